//! `penstock sql`: one query, or a shell.

use std::io::ErrorKind;

use anyhow::{Result, ensure};
use penstock_engine::{Caller, Engine, Statement};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::arguments::{Output, RowFormat};
use crate::control::Client;
use crate::{output, show};

const HELP: &str = "End a statement with `;`. SHOW TABLES lists tables and views, DESCRIBE name shows columns, and \\q leaves.";

pub enum Backend {
    Own(Box<Engine>),
    Server(Client),
}

impl Backend {
    /// Runs each statement in `sql` and prints its rows.
    pub fn answer(&self, sql: &str, output: Output) -> Result<()> {
        let statements = Statement::parse(sql)?;
        ensure!(
            statements.len() <= 1 || output.format != RowFormat::Parquet,
            "a Parquet file holds the rows of one statement"
        );
        for (position, statement) in statements.into_iter().enumerate() {
            let notes = match self {
                Backend::Server(server) => server.query(sql, position, output)?,
                Backend::Own(engine) => {
                    let mut answer = engine.query(statement, &Caller::command_line())?;
                    output::write(answer.schema.clone(), &mut answer, output)?;
                    show::caveats(&answer.into_caveats(), engine.zone())
                }
            };
            eprint!("{notes}");
        }
        Ok(())
    }
}

pub fn interact(backend: &Backend, output: Output) -> Result<()> {
    let (mut history, mut sql) = (Vec::<String>::new(), String::new());
    eprintln!("{HELP}");
    loop {
        // An editor catches Ctrl-C for as long as it lives, so none may outlive its line.
        let mut editor = DefaultEditor::new()?;
        history.iter().try_for_each(|entry| editor.add_history_entry(entry).map(drop))?;
        let line = editor.readline(if sql.is_empty() { "penstock> " } else { "       -> " });
        drop(editor);
        match line {
            Ok(line) => match line.trim().trim_end_matches(';') {
                "\\q" | "exit" | "quit" if sql.is_empty() => return Ok(()),
                "\\?" | "help" if sql.is_empty() => eprintln!("{HELP}"),
                "" if sql.is_empty() => {}
                _ => sql.extend([&line, "\n"]),
            },
            Err(ReadlineError::Interrupted) => sql.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                eprintln!("error: {error}")
            }
            Err(error) => return Err(error.into()),
        }
        if Statement::is_finished(&sql) {
            history.push(sql.trim_end().into());
            backend
                .answer(&std::mem::take(&mut sql), output)
                .unwrap_or_else(|error| eprint!("{}", show::error(&error)));
        }
    }
}

//! `penstock token`.

use anyhow::Result;
use penstock_engine::{Engine, TokenSummary};
use penstock_timeline::Zone;

use crate::arguments::TokenCommand;
use crate::commands::Outcome;
use crate::show::{Grid, text};

pub fn carry_out(command: TokenCommand, engine: &Engine) -> Result<Outcome> {
    let (stdout, stderr) = match command {
        TokenCommand::Create { name, role, set, expires } => {
            let secret =
                engine.create_token(&name, &role, &set, expires.map(|it| it.as_micros() as i64))?;
            (
                text([secret]),
                text([format!("{name}: created. Keep the token, as it cannot be shown again.")]),
            )
        }
        TokenCommand::List { format } => {
            let tokens = engine.list_tokens()?;
            (format.render(&tokens, || table(&tokens, engine.zone()))?, String::new())
        }
        TokenCommand::Revoke { name } => {
            engine.revoke_token(&name)?;
            (String::new(), text([format!("{name}: revoked")]))
        }
    };
    Ok(Outcome { stdout, stderr, has_failed: false })
}

fn table(tokens: &[TokenSummary], zone: Zone) -> String {
    let mut grid =
        Grid::new(["name", "role", "values", "created", "expires"].map(|it| (it, false)));
    for TokenSummary { name, role, values, created_at, expires_at } in tokens {
        let values: Vec<_> = values.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let expires = expires_at.map_or("never".into(), |it| zone.format(it.0));
        grid.push([name, role, &values.join(" "), &zone.format(created_at.0), &expires]);
    }
    grid.take_text()
}

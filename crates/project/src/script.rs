//! A program that a materialized view's rows are piped through.

use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use penstock_timeline::HOUR;
use twox_hash::XxHash3_128;

use crate::options::{Options, Setting};
use crate::{Diagnostic, Member, Site};

/// A word of the command that names such a file is code, whether or not `depends` lists it.
const CODE_ENDINGS: [&str; 10] = ["py", "sh", "js", "mjs", "ts", "rb", "pl", "r", "jl", "jar"];

#[derive(Clone, Debug)]
pub struct Script {
    /// The program and its arguments. No shell sees them.
    pub command: Vec<String>,
    /// Where it runs: the project's folder.
    pub folder: PathBuf,
    pub depends: Vec<Dependency>,
    /// Without them, it gives the columns that it is given.
    pub columns: Option<(Vec<Member>, Site)>,
    pub speaks_arrow: bool,
    /// For each slice, in microseconds.
    pub timeout: i64,
}

/// A file whose content is part of a view's definition.
#[derive(Clone, Debug)]
pub struct Dependency {
    pub name: String,
    pub hash: u128,
    pub(crate) stamp: String,
}

impl Script {
    pub(crate) fn of_options(
        options: &mut Options,
        root: &Path,
    ) -> Result<Option<Self>, Diagnostic> {
        let command = options.take("command");
        let [depends, columns, format, timeout] =
            ["depends", "columns", "format", "timeout"].map(|name| options.take(name));
        let Some(setting) = command else {
            let stray = depends.or(columns).or(format).or(timeout);
            return stray.map_or(Ok(None), |it| {
                Err(it.name_site.error(format!("`{}` needs a `command`", it.name)))
            });
        };
        let command = words(&setting)?;
        let mut paths: Vec<PathBuf> = command.iter().map(|word| root.join(word)).collect();
        let program = paths[0].clone();
        paths.retain(|path| {
            let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
            let is_code = CODE_ENDINGS.contains(&ending.as_str());
            // A link, as in a virtual environment, leads to what differs between machines.
            let is_program = *path == program && command[0].contains('/') && !path.is_symlink();
            path.starts_with(root) && path.is_file() && (is_code || is_program)
        });
        paths.extend(depends.as_ref().map(|it| matches(it, root)).transpose()?.unwrap_or_default());
        paths.sort();
        paths.dedup();
        let read = |path: &PathBuf| Dependency::read(root, path).map_err(|it| setting.invalid(it));
        let formats = [("json", false), ("arrow", true)];
        Ok(Some(Script {
            depends: paths.iter().map(read).collect::<Result<_, _>>()?,
            columns: columns.map(|it| Ok((members(&it)?, it.value_site))).transpose()?,
            speaks_arrow: format.map_or(Ok(false), |it| it.one_of(&formats))?,
            timeout: timeout.map_or(Ok(HOUR), |it| it.period().map(|period| period.nominal()))?,
            folder: root.into(),
            command,
        }))
    }

    /// A file that is no longer what the definition was read with.
    pub fn edited_dependency(&self) -> Option<&str> {
        let is_edited = |it: &&Dependency| {
            let path = self.folder.join(&it.name);
            stamp(&path) != it.stamp
                && !Dependency::read(&self.folder, &path).is_ok_and(|now| now.hash == it.hash)
        };
        self.depends.iter().find(is_edited).map(|it| it.name.as_str())
    }
}

impl Dependency {
    fn read(root: &Path, path: &Path) -> io::Result<Self> {
        let (stamp, mut hasher) = (stamp(path), XxHash3_128::new());
        let mut content = BufReader::with_capacity(1 << 20, fs_err::File::open(path)?);
        while let length @ 1.. = content.fill_buf()?.len() {
            hasher.write(content.buffer());
            content.consume(length);
        }
        let name = path.strip_prefix(root).unwrap_or(path).components().collect::<PathBuf>();
        Ok(Dependency { name: name.display().to_string(), hash: hasher.finish_128(), stamp })
    }
}

/// Changes when the file does.
pub(crate) fn stamp(path: &Path) -> String {
    format!("{:?}", path.metadata().ok().map(|it| (it.len(), it.modified().ok())))
}

fn words(setting: &Setting) -> Result<Vec<String>, Diagnostic> {
    let words = shlex::split(&setting.value).filter(|words| !words.is_empty());
    let words = words.ok_or_else(|| setting.invalid("it is empty, or leaves a quote open"))?;
    let is_operator = |word: &&String| {
        matches!(word.as_str(), "|" | "||" | "&&" | ";" | "<" | ">" | ">>" | "2>&1")
            && setting.value.split_whitespace().any(|bare| bare == *word)
    };
    match words.iter().find(is_operator) {
        Some(operator) => Err(setting
            .invalid(format_args!("no shell runs it, so `{operator}` would be a plain argument"))
            .help("put the pipeline in a script, and name that")),
        None => Ok(words),
    }
}

fn matches(setting: &Setting, root: &Path) -> Result<Vec<PathBuf>, Diagnostic> {
    let (mut all, root) = (Vec::new(), glob::Pattern::escape(&root.to_string_lossy()));
    for pattern in setting.value.split(',').map(str::trim) {
        let found = glob::glob(&Path::new(&root).join(pattern).to_string_lossy());
        let found = found.map_err(|error| setting.invalid(error.msg))?;
        let before = all.len();
        all.extend(found.flatten().filter(|path| path.is_file()));
        if all.len() == before {
            return Err(setting
                .invalid(format_args!("no file matches '{pattern}'"))
                .help("list files from the project's folder, as in 'score.py, lib/*.py'"));
        }
    }
    Ok(all)
}

fn members(setting: &Setting) -> Result<Vec<Member>, Diagnostic> {
    let columns = setting.sql(|parser| {
        parser.parse_comma_separated(|it| Ok((it.parse_identifier()?, it.parse_data_type()?)))
    })?;
    // Spans within the option's text mean nothing in the file.
    let nowhere = Site::of_text("columns", &setting.value);
    let members = columns.iter().map(|(name, kind)| Member::from_sql(name, kind, &nowhere));
    members.collect::<Result<_, _>>().map_err(|error| setting.value_site.adopt(error))
}

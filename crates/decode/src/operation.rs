//! What a change does to its key, as `_op` says it.

use serde_json::json;

/// `NAME_changes` has only the first two. The others are in the log, until a flush.
#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Upsert,
    Delete,
    /// A row of a snapshot.
    Read,
    /// An insert whose unchanged values are in the row that was deleted at the same position.
    Move,
    /// A move that has been given those values.
    Arrival,
    Truncate,
}

impl Operation {
    pub fn word(self) -> &'static str {
        match self {
            Operation::Upsert => "upsert",
            Operation::Delete => "delete",
            Operation::Read => "read",
            Operation::Move => "move",
            Operation::Arrival => "arrival",
            Operation::Truncate => "truncate",
        }
    }

    /// From what a user has written.
    pub fn of_input(word: &str) -> Option<Self> {
        let is_any = |words: &[&str]| words.iter().any(|it| it.eq_ignore_ascii_case(word.trim()));
        let upsert = is_any(&["", "upsert", "insert", "update"]).then_some(Operation::Upsert);
        upsert.or(is_any(&["delete"]).then_some(Operation::Delete))
    }

    /// The word, and then the columns that stay as they are, if there are any.
    pub fn leaving_out<'a>(self, unchanged: impl Iterator<Item = &'a str>) -> String {
        match unchanged.collect::<Vec<_>>() {
            names if names.is_empty() => self.word().into(),
            names => format!("{} {}", self.word(), json!(names)),
        }
    }

    /// From that. The rest is for [`Operation::unchanged`].
    pub fn of_stored(text: &str) -> (Self, &str) {
        let all = [
            Operation::Upsert,
            Operation::Delete,
            Operation::Read,
            Operation::Move,
            Operation::Arrival,
            Operation::Truncate,
        ];
        let found = all.into_iter().find_map(|it| Some((it, text.strip_prefix(it.word())?)));
        found.unwrap_or((Operation::Upsert, ""))
    }

    pub fn unchanged(rest: &str) -> impl Iterator<Item = String> + use<> {
        let names = (!rest.is_empty()).then(|| serde_json::from_str::<Vec<String>>(rest).ok());
        names.flatten().unwrap_or_default().into_iter()
    }
}

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    pub accepted: u64,
    pub rejected: u64,
    pub duplicate: u64,
    /// The first few.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejects: Vec<Rejection>,
    /// The parcels of a bundle that cannot be stored, however often they are sent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<Refused>,
    /// For a bundle: the table is keyed, so bundles must not overtake one another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ordered: bool,
    /// For a bundle: the table's `format` is CSV.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_csv: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rejection {
    pub line: i64,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refused {
    /// Its position in the bundle, from 0.
    pub parcel: usize,
    pub status: u16,
    pub code: String,
    pub error: String,
}

impl Receipt {
    pub const REJECTS_SHOWN: usize = 10;

    pub fn records(&self) -> u64 {
        self.accepted + self.rejected + self.duplicate
    }

    pub fn add(&mut self, other: Receipt) {
        self.accepted += other.accepted;
        self.rejected += other.rejected;
        self.duplicate += other.duplicate;
        self.rejects.extend(other.rejects);
        self.rejects.truncate(Self::REJECTS_SHOWN);
    }
}

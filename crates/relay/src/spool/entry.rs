//! A record of a spool's log is one or more entries. An entry is a format number, its arrival, how
//! many records, parcels and unpacked bytes it has, and its bundle's length, each in eight
//! little-endian bytes; and then that bundle.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use penstock_wire::Parcel;

const FORMAT: u64 = 1;
const FIELDS: usize = 6;

#[derive(Clone)]
pub(super) struct Entry {
    pub arrived_at: i64,
    pub records: u64,
    pub parcels: usize,
    pub unpacked_bytes: usize,
    pub bundle: Bytes,
}

impl Entry {
    pub fn new(parcels: &[Parcel], records: u64, bundle: Bytes) -> Self {
        let unpacked_bytes = parcels.iter().map(|it| it.body().len()).sum();
        Entry {
            arrived_at: penstock_wire::now(),
            records,
            parcels: parcels.len(),
            unpacked_bytes,
            bundle,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let sizes = [self.parcels, self.unpacked_bytes, self.bundle.len()].map(|it| it as u64);
        let fields = [[FORMAT, self.arrived_at as u64, self.records], sizes];
        [fields.map(|it| it.map(u64::to_le_bytes)).as_flattened().as_flattened(), &self.bundle]
            .concat()
    }

    pub fn decode_all(mut record: Bytes) -> Result<Vec<Self>> {
        let mut entries = Vec::new();
        while !record.is_empty() {
            let fields = record.get(..8 * FIELDS).context("an entry is cut off")?.as_chunks().0;
            let [format, arrived_at, records, parcels, unpacked_bytes, length] =
                std::array::from_fn(|at| u64::from_le_bytes(fields[at]));
            ensure!(
                format == FORMAT,
                "it has format {format}, which is from a newer release of Penstock"
            );
            ensure!(length <= (record.len() - 8 * FIELDS) as u64, "an entry is cut off");
            entries.push(Entry {
                arrived_at: arrived_at as i64,
                records,
                parcels: parcels as usize,
                unpacked_bytes: unpacked_bytes as usize,
                bundle: record.split_to(8 * FIELDS + length as usize).slice(8 * FIELDS..),
            });
        }
        Ok(entries)
    }
}

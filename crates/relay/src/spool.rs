//! Takes parcels into a log, one for each table, from which they are delivered.

mod entry;
mod lane;
mod queue;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use penstock_project::byte_size;
use penstock_wal::{Disk, LocalDisk};
use penstock_wire::{Parcel, Receipt, Undelivered, bundle, table_name};

use crate::metrics::Metrics;
use crate::route::{Route, Routes};
use crate::{Load, Settings, lock, records};
use entry::Entry;
use lane::Lane;

const DEFAULT_LIMIT_BYTES: usize = 10 << 30;
const DEFAULT_PARALLEL: usize = 32;
const DISK_RESERVE_BYTES: u64 = 64 << 20;
const MAX_TABLES: usize = 1024;
/// What upstream takes in one body, with room for a parcel's description.
const MAX_PACKED_BYTES: usize = 63 << 20;

pub(crate) struct Spool {
    folder: PathBuf,
    /// What it is called among a table's senders.
    name: String,
    limit_bytes: usize,
    parallel: usize,
    lanes: Mutex<HashMap<String, Arc<Lane>>>,
    _lock: fs_err::File,
}

impl Spool {
    pub fn open(
        folder: &Path,
        settings: &Settings,
        routes: &Routes,
        metrics: &Metrics,
    ) -> Result<Self> {
        fs_err::create_dir_all(folder)?;
        let folder = fs_err::canonicalize(folder)?;
        let file = fs_err::File::create(folder.join(".lock"))?;
        if file.file().try_lock().is_err() {
            bail!("another relay is using the spool {}", folder.display());
        }
        let spool = Spool {
            name: format!("relay {}:{}", settings.name(), folder.display()),
            limit_bytes: settings
                .spool_limit
                .as_deref()
                .map_or(Ok(DEFAULT_LIMIT_BYTES), byte_size)
                .map_err(|why| anyhow::anyhow!("invalid `spool_limit`: {why}"))?,
            parallel: settings.parallel.map_or(DEFAULT_PARALLEL, |it| it.get().into()),
            lanes: Mutex::default(),
            folder,
            _lock: file,
        };
        for table in LocalDisk.list(&spool.folder)? {
            let names = table_name(&table)
                .ok()
                .and_then(|_| LocalDisk.list(&spool.folder.join(&table)).ok());
            if names.is_some_and(|names| names.iter().any(|it| it.ends_with(".log"))) {
                let route = routes
                    .of(&table)
                    .context("the spool holds events that could not be delivered")?;
                spool.lane(&table, route, metrics)?;
            }
        }
        Ok(spool)
    }

    fn lane(&self, table: &str, route: &Route, metrics: &Metrics) -> Result<Arc<Lane>> {
        let mut lanes = lock(&self.lanes);
        if !lanes.contains_key(table) {
            anyhow::ensure!(
                lanes.len() < MAX_TABLES,
                "the spool holds {MAX_TABLES} tables, which is its limit"
            );
            lanes.insert(table.into(), Lane::start(self, table, route, metrics)?);
        }
        Ok(lanes[table].clone())
    }

    pub fn take(
        &self,
        table: &str,
        route: &Route,
        load: &Load,
        metrics: &Metrics,
    ) -> Result<Receipt, Undelivered> {
        let (parcels, mut receipt) = (load.unpack()?, Receipt::default());
        let lane = self.lane(table, route, metrics).map_err(Undelivered::because)?;
        let (given, mut kept, mut heartbeats) = (parcels.len(), Vec::new(), Vec::new());
        for (at, parcel) in parcels.into_iter().enumerate() {
            match (records::count(&parcel), parcel) {
                (_, Parcel::Heartbeat(heartbeat)) => heartbeats.push(heartbeat),
                (Ok(count), parcel) => {
                    receipt.accepted += count;
                    kept.push(parcel);
                }
                (Err(why), _) => receipt.refused.push(records::refused(at, &why)),
            }
        }
        if !kept.is_empty() {
            self.check_room(metrics)?;
            let packed = match (load, lane.identify(&mut kept)) {
                (Load::Packed(packed), false) if kept.len() == given => packed.clone(),
                _ => bundle::pack(&kept).into(),
            };
            if packed.len() > MAX_PACKED_BYTES {
                return Err(Undelivered::refused(
                    413,
                    "too_large",
                    "compressed, the body is over the limit of 63 MiB",
                ));
            }
            lane.append(Entry::new(&kept, receipt.accepted, packed))
                .map_err(Undelivered::because)?;
        }
        lane.hold(heartbeats);
        let (is_ordered, is_csv) = lane.table_traits();
        Ok(Receipt { is_ordered, is_csv, ..receipt })
    }

    fn check_room(&self, metrics: &Metrics) -> Result<(), Undelivered> {
        let why = match LocalDisk.free_bytes(&self.folder).map_err(Undelivered::because)? {
            _ if metrics.spool_bytes.get() as usize >= self.limit_bytes => {
                "the relay's spool has reached `spool_limit`"
            }
            ..DISK_RESERVE_BYTES => "the disk of the relay's spool is nearly full",
            _ => return Ok(()),
        };
        Err(Undelivered {
            retry_after: Duration::from_secs(5),
            ..Undelivered::refused(429, "disk_full", why)
        })
    }

    pub fn stop(&self) {
        let lanes: Vec<_> = lock(&self.lanes).values().cloned().collect();
        std::thread::scope(|threads| {
            lanes.iter().for_each(|lane| drop(threads.spawn(|| lane.stop())))
        });
    }
}

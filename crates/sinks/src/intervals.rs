//! Cuts rows that are in the order of their time at the ends of intervals.

use anyhow::Result;
use arrow::array::RecordBatch;
use penstock_render::Batches;
use penstock_store::instants;
use penstock_timeline::Range;

use crate::Source;

/// Hands `take` each interval that has rows, and those rows. It must read them all.
pub(crate) fn each(
    source: Source,
    rows: Batches,
    mut take: impl FnMut(Range, Batches) -> Result<()>,
) -> Result<()> {
    let (time, zone) = (source.snapshot.spec.time_position(), source.snapshot.lake.zone);
    let cut = |batch: RecordBatch| {
        let Some((time, interval)) = time.zip(source.interval) else {
            return vec![(Range::ALL, batch)];
        };
        let (times, mut pieces, mut start) = (instants(batch.column(time), zone), Vec::new(), 0);
        while start < times.len() {
            let range = interval.around(times[start]);
            let length = times[start..].partition_point(|it| *it < range.end).max(1);
            pieces.push((range, batch.slice(start, length)));
            start += length;
        }
        pieces
    };
    let pieces = rows.flat_map(|batch| match batch {
        Ok(batch) => cut(batch).into_iter().filter(|it| it.1.num_rows() > 0).map(Ok).collect(),
        Err(error) => vec![Err(error)],
    });
    let mut pieces = pieces.peekable();
    while let Some((range, first)) = pieces.next().transpose()? {
        let rest =
            std::iter::from_fn(|| pieces.next_if(|it| !it.as_ref().is_ok_and(|it| it.0 != range)));
        take(range, &mut [Ok(first)].into_iter().chain(rest.map(|it| Ok(it?.1))))?;
    }
    Ok(())
}

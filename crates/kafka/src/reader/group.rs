//! A reader's offsets in its consumer group. Each carries its topic's id and rewinds as metadata.

use std::time::{Duration, Instant};

use anyhow::Result;
use penstock_wire::Partition;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use super::Place;
use crate::client::Complaints;
use crate::survey::{Survey, TIMEOUT};

const EVERY: Duration = Duration::from_secs(1);
/// A commit that fails can hold reading up for seconds.
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Brokers forget offsets that are not committed again.
const UNCHANGED_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Group {
    tried_at: Option<Instant>,
    /// `None` if the last commit was refused.
    committed: Option<Vec<Place>>,
}

pub(super) fn committed(
    consumer: &BaseConsumer<Complaints>,
    topic: &str,
    survey: &Survey,
) -> Result<Vec<Place>> {
    let mut asked = TopicPartitionList::new();
    for number in survey.offsets.keys().chain(&survey.leaderless) {
        asked.add_partition(topic, *number);
    }
    let mut places = Vec::new();
    for answer in consumer.committed_offsets(asked, 2 * TIMEOUT)?.elements() {
        answer.error()?;
        if let Offset::Offset(next) = answer.offset() {
            let (topic_id, rewinds) =
                serde_json::from_str(answer.metadata()).unwrap_or((survey.topic_id.clone(), 0));
            places.push((
                Partition { topic: topic.into(), topic_id, number: answer.partition(), rewinds },
                next,
            ));
        }
    }
    Ok(places)
}

impl Group {
    /// Says why it has failed, the first time in a row.
    pub fn commit(
        &mut self,
        consumer: &BaseConsumer<Complaints>,
        places: Vec<Place>,
        is_last: bool,
    ) -> Option<String> {
        let is_unchanged = self.committed.as_ref() == Some(&places);
        let pause = match self.committed {
            _ if is_unchanged => UNCHANGED_EVERY,
            _ if is_last => Duration::ZERO,
            Some(_) => EVERY,
            None => AFTER_FAILURE,
        };
        if places.is_empty() || self.tried_at.is_some_and(|it| it.elapsed() < pause) {
            return None;
        }
        let was_working = self.tried_at.is_none() || self.committed.is_some();
        let outcome = offsets(&places).and_then(|it| consumer.commit(&it, CommitMode::Sync));
        (self.tried_at, self.committed) = (Some(Instant::now()), outcome.is_ok().then_some(places));
        let failure = outcome.err().filter(|_| was_working)?;
        Some(format!("cannot commit the offsets to the consumer group: {failure}"))
    }
}

fn offsets(places: &[Place]) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (Partition { topic, topic_id, number, rewinds }, next) in places {
        let mut entry = list.add_partition(topic, *number);
        entry.set_offset(Offset::Offset(*next))?;
        entry.set_metadata(serde_json::json!([topic_id, rewinds]).to_string());
    }
    Ok(list)
}

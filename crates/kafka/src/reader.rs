//! Reads every partition of a topic from the places that its caller has stored. It joins no group.

mod cursor;
mod group;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use penstock_wire::{Heartbeat, Message, Messages, Partition};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message as _, Offset, TopicPartitionList};

use crate::client::{Complaints, refusal};
use crate::registry::Registry;
use crate::survey::{Survey, Surveyor};
use crate::{PLACE_HEADER, SENDER_HEADER, Start, Subscription};
use cursor::Cursor;
use group::Group;

const SURVEY_EVERY: Duration = Duration::from_secs(1);
const BATCH_BYTES: usize = 4 << 20;
const BATCH_TIME: Duration = Duration::from_millis(100);
/// A batch ends once no message has come for this long.
const LULL: Duration = Duration::from_millis(5);

/// A partition, and the offset to read next.
pub type Place = (Partition, i64);

pub struct Reader {
    consumer: BaseConsumer<Complaints>,
    surveyor: Surveyor,
    registry: Option<Registry>,
    is_avro: bool,
    reads_keys: bool,
    topic: String,
    topic_id: String,
    cursors: BTreeMap<i32, Cursor>,
    next_survey: Instant,
    /// When the ends were taken that the cursors are heading for.
    goal_at: Option<i64>,
    through: Option<i64>,
    has_advanced: bool,
    group: Group,
    /// What was found to be lost or changed. The caller takes them.
    pub notices: Vec<String>,
    /// Why some of the topic may be unread. Reading goes on.
    pub trouble: Option<String>,
}

impl Reader {
    /// Without `stored` places, the group's are used. `now` is in microseconds, here and below.
    pub fn open(subscription: &Subscription, stored: Option<Vec<Place>>, now: i64) -> Result<Self> {
        let (Subscription { connection, root, topic, .. }, config) =
            (subscription, subscription.config()?);
        let mut surveyor = Surveyor::new(&config, topic)?;
        let survey = surveyor.survey_patiently()?;
        let mut reader = Reader {
            consumer: config.create_with_context(Complaints::default()).map_err(refusal)?,
            registry: (subscription.is_avro
                || subscription.may_be_avro && connection.schema_registry.is_some())
            .then(|| Registry::new(connection, root))
            .transpose()?,
            is_avro: subscription.is_avro,
            reads_keys: subscription.reads_keys,
            surveyor,
            topic: topic.to_string(),
            topic_id: survey.topic_id.clone(),
            cursors: BTreeMap::new(),
            next_survey: Instant::now() + SURVEY_EVERY,
            goal_at: None,
            through: None,
            has_advanced: false,
            group: Group::default(),
            notices: Vec::new(),
            trouble: None,
        };
        let stored =
            stored.map_or_else(|| group::committed(&reader.consumer, topic, &survey), Ok)?;
        reader.resume(stored, subscription.start, &survey)?;
        reader.follow(survey, now).map(|()| reader)
    }

    fn partition(&self, number: i32, rewinds: u32) -> Partition {
        Partition { topic: self.topic.clone(), topic_id: self.topic_id.clone(), number, rewinds }
    }

    fn resume(&mut self, mut stored: Vec<Place>, start: Start, survey: &Survey) -> Result<()> {
        stored.retain(|(it, _)| it.topic == self.topic);
        stored.sort_by_key(|(it, _)| it.rewinds);
        let known = |(it, _): &&Place| it.topic_id != Partition::UNKNOWN_TOPIC_ID;
        let other = stored.iter().filter(known).find(|(it, _)| it.topic_id != survey.topic_id);
        match other.map(|(it, _)| it.topic_id.clone()) {
            Some(known) if survey.topic_id == Partition::UNKNOWN_TOPIC_ID => self.topic_id = known,
            Some(_) if stored.iter().any(|(it, _)| it.topic_id == survey.topic_id) => {}
            Some(_) => self
                .notices
                .push("it has been deleted and made again, so it is read from its start".into()),
            // An upgrade of the brokers gives a topic an id, and does not make it another topic.
            None => {
                for (Partition { number, rewinds, .. }, next) in &stored {
                    self.cursors.insert(
                        *number,
                        Cursor::new((self.partition(*number, *rewinds), *next), true),
                    );
                }
            }
        }
        let numbers: Vec<i32> = survey.offsets.keys().copied().collect();
        let starts = match start {
            Start::Time(time) if stored.is_empty() => {
                self.surveyor.offsets(&numbers, Offset::Offset(time.max(0) / 1000))?
            }
            _ => BTreeMap::new(),
        };
        if stored.is_empty() && !matches!(start, Start::Earliest) {
            survey.shortfall().map_or(Ok(()), |why| Err(anyhow!(why)))?;
            let place = |it: &i32| {
                (self.partition(*it, 0), *starts.get(it).unwrap_or(&survey.offsets[it].end))
            };
            self.cursors = numbers.iter().map(|it| (*it, Cursor::new(place(it), true))).collect();
        }
        let own = stored.into_iter().filter(|(it, _)| it.topic_id == self.topic_id);
        self.cursors.extend(own.map(|place| (place.0.number, Cursor::new(place, false))));
        Ok(())
    }

    /// Brings the cursors in line with what the topic holds.
    fn follow(&mut self, survey: Survey, now: i64) -> Result<()> {
        self.check_id(&survey.topic_id)?;
        self.trouble = survey.shortfall();
        for (number, offsets) in survey.offsets {
            let new = Cursor::new((self.partition(number, 0), offsets.start), true);
            let cursor = self.cursors.entry(number).or_insert(new);
            self.notices.extend(cursor.fit(offsets, self.goal_at.is_none()));
        }
        self.goal_at = self.goal_at.or(self.trouble.is_none().then_some(now));
        if self.cursors.values().any(|it| it.must_seek) {
            let mut places = TopicPartitionList::new();
            for (number, cursor) in &mut self.cursors {
                places.add_partition_offset(&self.topic, *number, Offset::Offset(cursor.next))?;
                cursor.must_seek = false;
            }
            self.consumer.assign(&places)?;
        }
        Ok(())
    }

    fn check_id(&self, found: &str) -> Result<()> {
        let is_same = found == self.topic_id || found == Partition::UNKNOWN_TOPIC_ID;
        ensure!(
            is_same || self.topic_id != Partition::UNKNOWN_TOPIC_ID,
            "its brokers have been upgraded"
        );
        ensure!(is_same, "it has been deleted and made again");
        Ok(())
    }

    /// Waits a little for messages. The caller must store them before it asks for more or for a
    /// heartbeat, and open a new reader after an error.
    pub fn read(&mut self, now: i64) -> Result<Vec<Messages>> {
        if Instant::now() >= self.next_survey {
            match self.surveyor.survey() {
                Ok(survey) => self.follow(survey, now)?,
                Err(error) => self.trouble = Some(format!("{error:#}")),
            }
            self.next_survey = Instant::now() + SURVEY_EVERY;
        }
        self.gather()?;
        // This moves past the markers of transactions, which are no messages.
        for position in self.consumer.position()?.elements() {
            if let (Offset::Offset(next), Some(cursor)) =
                (position.offset(), self.cursors.get_mut(&position.partition()))
            {
                cursor.skip_to(next);
            }
        }
        let batches: Vec<Messages> = self.cursors.values_mut().filter_map(Cursor::take).collect();
        if !batches.is_empty() {
            // The consumer would go on into a new topic of the same name without a word.
            self.surveyor.topic_id().and_then(|id| self.check_id(&id))?;
            self.has_advanced = true;
        }
        if self.cursors.values().all(Cursor::has_reached_goal) {
            self.through = self.goal_at.take().or(self.through);
        }
        Ok(batches)
    }

    fn gather(&mut self) -> Result<()> {
        let (started, mut bytes, mut json, mut key_json) =
            (Instant::now(), 0, Vec::new(), Vec::new());
        let is_nearly_there =
            self.goal_at.is_some() && self.cursors.values().all(Cursor::has_reached_goal);
        let mut patience = if is_nearly_there { Duration::ZERO } else { BATCH_TIME };
        self.registry.iter_mut().for_each(Registry::forget_failures);
        for count in 1u32.. {
            // A poll that may wait reads the clock several times.
            let event = self.consumer.poll(Duration::ZERO).or_else(|| self.consumer.poll(patience));
            let Some(event) = event else { break };
            patience = LULL;
            match event {
                Ok(message) => {
                    let Some(cursor) = self.cursors.get_mut(&message.partition()) else { continue };
                    let mut read = essentials(&message);
                    if let Some((registry, key)) =
                        self.registry.as_mut().zip(read.key).filter(|_| self.reads_keys)
                        && registry.write_json(key, &mut key_json)?.is_ok()
                    {
                        read.key = Some(&key_json);
                    }
                    let is_avro = read.value.first().is_some_and(|it| *it == 0 || self.is_avro);
                    let fault = match self.registry.as_mut().filter(|_| is_avro) {
                        Some(registry) => registry
                            .write_json(read.value, &mut json)?
                            .map(|()| read.value = &json)
                            .err(),
                        None => None,
                    };
                    bytes += read.value.len() + read.key.map_or(0, <[u8]>::len) + 64;
                    cursor.push(&Message { fault: fault.as_deref(), ..read });
                }
                Err(KafkaError::PartitionEOF(number)) => {
                    self.cursors.entry(number).and_modify(Cursor::meet_end);
                }
                Err(error) => {
                    let why = self.consumer.context().take().unwrap_or(error.to_string());
                    match error {
                        KafkaError::MessageConsumptionFatal(_) => return Err(anyhow!(why)),
                        KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset) => {
                            self.cursors.values_mut().for_each(|it| it.must_seek = true);
                        }
                        // After these the consumer would go on past the messages that it cannot read.
                        KafkaError::MessageConsumption(
                            RDKafkaErrorCode::BadMessage
                            | RDKafkaErrorCode::BadCompression
                            | RDKafkaErrorCode::NotImplemented,
                        ) => return Err(anyhow!(why)),
                        _ => self.trouble = Some(why),
                    }
                }
            }
            if bytes >= BATCH_BYTES || count % 16 == 0 && started.elapsed() >= BATCH_TIME {
                break;
            }
        }
        Ok(())
    }

    /// All that the topic held at this time has been read.
    pub fn through(&self) -> Option<i64> {
        self.through
    }

    pub fn heartbeat(&mut self, sender: String) -> Heartbeat {
        let is_catching_up = std::mem::take(&mut self.has_advanced) && self.goal_at.is_some();
        Heartbeat { sender, through: self.through, is_catching_up, ..Heartbeat::default() }
    }

    /// How many offsets were unread at the last survey.
    pub fn lag(&self) -> u64 {
        self.cursors.values().map(Cursor::lag).sum()
    }

    /// How far it has read.
    pub fn places(&self) -> Vec<Place> {
        self.cursors.values().map(|it| (it.partition.clone(), it.next)).collect()
    }

    /// Commits those of `places` that are of this topic to the consumer group, if that is due or
    /// they are the `last`. A refusal is a notice.
    pub fn commit(&mut self, mut places: Vec<Place>, is_last: bool) {
        places
            .retain(|(it, _)| self.cursors.get(&it.number).is_some_and(|own| own.partition == *it));
        self.notices.extend(self.group.commit(&self.consumer, places, is_last));
    }
}

fn essentials<'a>(message: &'a BorrowedMessage) -> Message<'a> {
    let header = |name| {
        let headers = message.headers()?;
        (0..headers.count()).filter_map(|at| headers.try_get(at)).find(|it| it.key == name)?.value
    };
    let place = || {
        let (start, end) = str::from_utf8(header(PLACE_HEADER)?).ok()?.split_once('-')?;
        Some(start.parse().ok()?..end.parse().ok()?)
    };
    Message {
        offset: message.offset(),
        timestamp: message.timestamp().to_millis(),
        key: message.key(),
        value: message.payload().unwrap_or_default(),
        sender: header(SENDER_HEADER).and_then(|sender| Some((sender, place()?))),
        fault: None,
    }
}

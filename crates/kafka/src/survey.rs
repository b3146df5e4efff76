//! Asks the brokers what a topic holds. It has a client of its own, as a question would wait behind
//! a consumer's long fetch.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use penstock_wire::Backoff;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::client::{Complaints, refusal};
use crate::topic_id;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Surveyor {
    client: BaseConsumer<Complaints>,
    topic: String,
    /// The broker that has answered last.
    broker: i32,
    /// What to say if none does.
    unanswered: String,
}

pub(crate) struct Survey {
    pub topic_id: String,
    /// Each partition's offsets, up to its first open transaction.
    pub offsets: BTreeMap<i32, Range<i64>>,
    /// The partitions that are left out, as they have no leader.
    pub leaderless: Vec<i32>,
}

impl Survey {
    pub fn shortfall(&self) -> Option<String> {
        Some(format!("partition {} has no leader", self.leaderless.first()?))
    }
}

impl Surveyor {
    pub fn new(config: &ClientConfig, topic: &str) -> Result<Self> {
        let client = config.clone().remove("group.id").create_with_context(Complaints::default());
        let [brokers, protocol] =
            ["bootstrap.servers", "security.protocol"].map(|it| config.get(it).unwrap_or_default());
        let has_tls = protocol.ends_with("ssl");
        let unanswered = format!(
            "no broker at {brokers} answers {} TLS; if they are up, try `tls = {}`",
            if has_tls { "over" } else { "without" },
            !has_tls
        );
        Ok(Surveyor {
            client: client.map_err(refusal)?,
            topic: topic.into(),
            broker: -1,
            unanswered,
        })
    }

    pub fn survey(&mut self) -> Result<Survey> {
        let survey = self.partitions().and_then(|[partitions, leaderless]| {
            let topic_id = topic_id::ask(self.client.client(), self.broker, &self.topic, TIMEOUT)?;
            let starts = self.offsets(&partitions, Offset::Beginning)?;
            let ends = self.offsets(&partitions, Offset::End)?;
            let offsets = partitions.iter().map(|it| Some((*it, *starts.get(it)?..*ends.get(it)?)));
            Ok(Survey {
                topic_id,
                leaderless,
                offsets: offsets.collect::<Option<_>>().context("a partition has no offsets")?,
            })
        });
        self.explain(survey)
    }

    /// An election of a leader fails a question or two.
    pub fn survey_patiently(&mut self) -> Result<Survey> {
        let (started, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            match self.survey() {
                Err(_) if started.elapsed() < TIMEOUT / 2 => std::thread::sleep(backoff.pause()),
                outcome => return outcome,
            }
        }
    }

    pub fn topic_id(&mut self) -> Result<String> {
        let ask = |it: &Self| topic_id::ask(it.client.client(), it.broker, &it.topic, TIMEOUT);
        let id = ask(self).or_else(|_| self.partitions().and_then(|_| ask(self)));
        self.explain(id)
    }

    /// `Offset::Offset` is a time in milliseconds. Partitions with nothing from then on are left out.
    pub fn offsets(&self, partitions: &[i32], at: Offset) -> Result<BTreeMap<i32, i64>> {
        let mut asked = TopicPartitionList::new();
        for partition in partitions {
            asked.add_partition_offset(&self.topic, *partition, at)?;
        }
        let mut offsets = BTreeMap::new();
        for answer in self.client.offsets_for_times(asked, TIMEOUT)?.elements() {
            answer.error().with_context(|| format!("partition {}", answer.partition()))?;
            if let Offset::Offset(offset) = answer.offset() {
                offsets.insert(answer.partition(), offset);
            }
        }
        Ok(offsets)
    }

    /// Those with a leader, and those without.
    fn partitions(&mut self) -> Result<[Vec<i32>; 2]> {
        let metadata = self.client.fetch_metadata(Some(&self.topic), TIMEOUT)?;
        // The answer may have come from a bootstrap address, which has no id.
        let leaders = metadata.topics().iter().flat_map(|it| it.partitions()).map(|it| it.leader());
        self.broker = [metadata.orig_broker_id()]
            .into_iter()
            .chain(leaders)
            .find(|it| *it >= 0)
            .unwrap_or(-1);
        let topic = metadata.topics().first().context("the brokers do not know the topic")?;
        match topic.error().map(RDKafkaErrorCode::from) {
            None => Ok([true, false].map(|is_led| {
                topic
                    .partitions()
                    .iter()
                    .filter(|it| (it.leader() >= 0) == is_led)
                    .map(|it| it.id())
                    .collect()
            })),
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => bail!("it does not exist"),
            Some(code) => bail!(code),
        }
    }

    fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        // Its queue holds only complaints and log lines, and would grow without end.
        let patience = Duration::from_millis(if outcome.is_ok() { 0 } else { 20 });
        while self.client.poll(patience).is_some() {}
        let complaint = self.client.context().take();
        outcome.map_err(|error| match complaint {
            Some(complaint) => anyhow!(complaint),
            None if error.downcast_ref().and_then(KafkaError::rdkafka_error_code)
                == Some(RDKafkaErrorCode::BrokerTransportFailure) =>
            {
                anyhow!("{}", self.unanswered)
            }
            None => anyhow!("{error}"),
        })
    }
}

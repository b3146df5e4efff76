//! Where each table goes, and one attempt to get parcels there.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use glob::Pattern;
use penstock_kafka::Writer;
use penstock_project::{Connection, Topic};
use penstock_wire::{
    Identity, Parcel, Receipt, Refused, Undelivered, Upstream, bundle, expand_variables,
};

use crate::records::{self, Body};
use crate::settings::RouteSettings;
use crate::{Load, Settings};

pub(crate) struct Routes(Vec<(Vec<Pattern>, Route)>);

#[derive(Clone)]
pub(crate) struct Route {
    to: Destination,
    topic: Option<String>,
    key: Option<String>,
}

#[derive(Clone)]
enum Destination {
    Penstock(Arc<Upstream>),
    Kafka(Arc<Writer>),
}

impl Destination {
    fn open(connection: &Connection, settings: &Settings) -> Result<Self> {
        let expand = |text: &String| expand_variables(text).map_err(Error::msg);
        Ok(match connection {
            Connection::Postgres(_) => {
                anyhow::bail!("a route leads to a connection of type penstock or kafka")
            }
            Connection::Kafka(kafka) => {
                Destination::Kafka(Writer::new(kafka, &settings.root)?.into())
            }
            Connection::Penstock(server) => {
                let urls = server.urls.iter().map(expand).collect::<Result<Vec<_>>>()?;
                let authority = server.tls_ca.as_ref().map(|path| settings.root.join(path));
                let token = server.token.as_ref().map(expand).transpose()?;
                Destination::Penstock(Upstream::new(&urls, token, authority.as_deref())?.into())
            }
        })
    }
}

impl Routes {
    pub fn new(settings: &Settings) -> Result<Self> {
        ensure!(!settings.routes.is_empty(), "the relay has no [[routes]]");
        let (mut destinations, mut routes) = (HashMap::new(), Vec::new());
        for RouteSettings { tables, to: name, topic, key } in &settings.routes {
            if !destinations.contains_key(name) {
                let opened = Destination::open(settings.connection(name)?, settings);
                destinations
                    .insert(name, opened.with_context(|| format!("in the connection `{name}`"))?);
            }
            let to = destinations[name].clone();
            ensure!(
                matches!(to, Destination::Kafka(_)) || topic.is_none() && key.is_none(),
                "`topic` and `key` are for routes to Kafka, and `{name}` is not one"
            );
            ensure!(topic.as_deref().is_none_or(Topic::is_name), Topic::NAME_RULE);
            let pattern = |it: &String| {
                Pattern::new(&it.to_lowercase()).with_context(|| format!("in the tables `{it}`"))
            };
            routes.push((
                tables.iter().map(pattern).collect::<Result<_>>()?,
                Route { to, topic: topic.clone(), key: key.clone() },
            ));
        }
        Ok(Routes(routes))
    }

    pub fn of(&self, table: &str) -> Result<&Route, Undelivered> {
        Ok(&self.0[self.position_of(table)?].1)
    }

    /// Of the first that matches.
    pub fn position_of(&self, table: &str) -> Result<usize, Undelivered> {
        let in_public = (!table.contains('.')).then(|| format!("public.{table}"));
        let matches = |it: &Pattern| {
            it.matches(table)
                || in_public
                    .as_ref()
                    .is_some_and(|name| it.as_str().contains('.') && it.matches(name))
        };
        let route = self.0.iter().position(|(patterns, _)| patterns.iter().any(matches));
        let none = || {
            Undelivered::refused(
                404,
                "not_found",
                format_args!("the relay has no route for `{table}`"),
            )
        };
        route.ok_or_else(none)
    }
}

impl Route {
    pub fn deliver(&self, table: &str, load: Load) -> Result<Receipt, Undelivered> {
        match (&self.to, load) {
            (Destination::Penstock(upstream), Load::Packed(packed)) => {
                upstream.send(table, &packed)
            }
            (Destination::Penstock(upstream), Load::Parcels(mut parcels)) => {
                // An address may store a request and fail to say so, and then the next one gets it.
                for parcel in parcels.iter_mut().filter(|_| upstream.can_fail_over()) {
                    if let Parcel::Events(request) = parcel
                        && request.identity == Identity::None
                    {
                        request.identity = Identity::Key(uuid::Uuid::new_v4().to_string());
                    }
                }
                upstream.send(table, &bundle::pack(&parcels))
            }
            (Destination::Kafka(writer), load) => self.write(writer, table, &load.unpack()?),
        }
    }

    /// Heartbeats are left out: the topic's readers would take them for events.
    fn write(
        &self,
        writer: &Writer,
        table: &str,
        parcels: &[Parcel],
    ) -> Result<Receipt, Undelivered> {
        let (topic, key) = (self.topic.as_deref().unwrap_or(table), self.key.as_deref());
        // A topic's reader may be a keyed table.
        let mut receipt = Receipt { is_ordered: true, ..Receipt::default() };
        let bodies = parcels.iter().map(|it| {
            if let Parcel::Events(request) = it { Some(Body::open(request)) } else { None }
        });
        let (bodies, mut messages): (Vec<_>, _) = (bodies.collect(), Vec::new());
        for (at, (parcel, body)) in parcels.iter().zip(&bodies).enumerate() {
            let (own, count) = match (parcel, body) {
                (_, Some(Ok(body))) => (body.messages(key), body.count()),
                (_, Some(Err(why))) => {
                    receipt.refused.push(records::refused(at, why));
                    continue;
                }
                (Parcel::Messages(parcel), _) => {
                    (records::passed_on(parcel, key), parcel.iter().count() as u64)
                }
                _ => continue,
            };
            match writer.check_sizes(&own) {
                Ok(()) => {
                    messages.extend(own);
                    receipt.accepted += count;
                }
                Err(error) => receipt.refused.push(Refused {
                    parcel: at,
                    status: 413,
                    code: "too_large".into(),
                    error,
                }),
            }
        }
        match (writer.write(topic, &messages), parcels) {
            (Err(Undelivered { status: Some((status, code)), error, .. }), [_]) => Ok(Receipt {
                accepted: 0,
                refused: vec![Refused { parcel: 0, status, code, error }],
                ..receipt
            }),
            // The brokers have a lower limit, and one parcel must not hold the others up.
            (Err(Undelivered { status: Some(_), .. }), _) => {
                let mut total = Receipt { is_ordered: true, ..Receipt::default() };
                for (at, parcel) in parcels.chunks(1).enumerate() {
                    let mut own = self.write(writer, table, parcel)?;
                    total.refused.extend(own.refused.pop().map(|it| Refused { parcel: at, ..it }));
                    total.add(own);
                }
                Ok(total)
            }
            (outcome, _) => outcome.map(|()| receipt),
        }
    }
}

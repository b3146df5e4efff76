//! A topic's id, for which the `rdkafka` crate has no safe call.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rdkafka::ClientContext;
use rdkafka::bindings::*;
use rdkafka::client::Client;

/// A librdkafka object, and the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the pointer came from the constructor that this function belongs to.
            unsafe { self.1(self.0) }
        }
    }
}

pub(crate) fn ask<C: ClientContext>(
    client: &Client<C>,
    broker: i32,
    topic: &str,
    timeout: Duration,
) -> Result<String> {
    let (name, client, timeout) =
        (CString::new(topic)?, client.native_ptr(), timeout.as_millis() as i32);
    let (mut names, mut complaint) = ([name.as_ptr()], [0; 256]);
    // SAFETY: every pointer is of an object that lives to the end of this block, and what the
    // event lends is copied before the event is freed.
    unsafe {
        let queue = Owned(rd_kafka_queue_new(client), rd_kafka_queue_destroy);
        let topics = rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), 1);
        let topics = Owned(topics, rd_kafka_TopicCollection_destroy);
        let options = rd_kafka_AdminOptions_new(
            client,
            rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS,
        );
        let options = Owned(options, rd_kafka_AdminOptions_destroy);
        rd_kafka_AdminOptions_set_request_timeout(
            options.0,
            timeout,
            complaint.as_mut_ptr(),
            complaint.len(),
        );
        rd_kafka_AdminOptions_set_broker(
            options.0,
            broker,
            complaint.as_mut_ptr(),
            complaint.len(),
        );
        rd_kafka_DescribeTopics(client, topics.0, options.0, queue.0);
        let event = Owned(rd_kafka_queue_poll(queue.0, 2 * timeout), rd_kafka_event_destroy);
        ensure!(!event.0.is_null(), "the broker does not answer");
        if rd_kafka_event_error(event.0) != rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR {
            bail!("{}", CStr::from_ptr(rd_kafka_event_error_string(event.0)).to_string_lossy());
        }
        let mut count = 0;
        let found = rd_kafka_DescribeTopics_result_topics(
            rd_kafka_event_DescribeTopics_result(event.0),
            &mut count,
        );
        ensure!(count == 1, "the broker does not describe the topic");
        if let Some(error) = rd_kafka_TopicDescription_error(*found).as_ref() {
            bail!("{}", CStr::from_ptr(rd_kafka_error_string(error)).to_string_lossy());
        }
        let id = rd_kafka_Uuid_base64str(rd_kafka_TopicDescription_topic_id(*found));
        ensure!(!id.is_null(), "the broker gives no id for the topic");
        Ok(CStr::from_ptr(id).to_string_lossy().into())
    }
}

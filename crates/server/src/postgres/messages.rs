//! Framing, and the fields of messages.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result};
use bytes::BufMut;
use penstock_engine::Stop;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, WriteHalf};
use tokio::runtime::Handle;

use crate::listen::Stream;

const PIECE_BYTES: usize = 64 << 10;

pub(super) struct Message {
    pub kind: u8,
    pub body: Vec<u8>,
}

/// What follows a length. Memory is taken only as the bytes arrive.
pub(super) async fn read_body(
    input: &mut (impl AsyncRead + Unpin),
    most: usize,
) -> io::Result<Vec<u8>> {
    let length = (input.read_u32().await? as usize).checked_sub(4).filter(|it| *it <= most);
    let length = length.ok_or_else(|| {
        io::Error::new(
            ErrorKind::InvalidData,
            format!("a message is over the limit of {most} bytes"),
        )
    })?;
    let mut body = Vec::with_capacity(length.min(PIECE_BYTES));
    match input.take(length as u64).read_to_end(&mut body).await? {
        read if read == length => Ok(body),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

impl Message {
    pub async fn read(input: &mut (impl AsyncRead + Unpin), most: usize) -> io::Result<Message> {
        Ok(Message { kind: input.read_u8().await?, body: read_body(input, most).await? })
    }
}

/// The rest of a message.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).context("a message ends too soon")
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.bytes(N)?.try_into()?)
    }

    pub fn short(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn int(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn text(&mut self) -> Result<&'a str> {
        let length = self.0.iter().position(|it| *it == 0).unwrap_or(self.0.len());
        str::from_utf8(&self.bytes(length + 1)?[..length]).context("text must be in UTF-8")
    }

    /// A length and that many bytes, or NULL.
    pub fn value(&mut self) -> Result<Option<&'a [u8]>> {
        usize::try_from(self.int()?).ok().map(|it| self.bytes(it)).transpose()
    }

    /// A count, and that many.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.short()?).map(|_| item(self)).collect()
    }
}

/// Appends a message. If `fill` fails, nothing is appended.
pub(super) fn try_put(
    out: &mut Vec<u8>,
    kind: u8,
    fill: impl FnOnce(&mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    let start = out.len();
    out.extend([kind, 0, 0, 0, 0]);
    let length = fill(out)
        .and_then(|()| Ok(i32::try_from(out.len() - start - 1)?))
        .inspect_err(|_| out.truncate(start))?;
    out[start + 1..start + 5].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

pub(super) fn put(out: &mut Vec<u8>, kind: u8, body: &[u8]) {
    out.push(kind);
    out.put_u32(body.len() as u32 + 4);
    out.extend(body);
}

/// Each ends with a zero byte, so none can hold one.
pub(super) fn texts<S: AsRef<str>>(all: impl IntoIterator<Item = S>) -> Vec<u8> {
    all.into_iter()
        .flat_map(|it| [it.as_ref().replace('\0', " "), "\0".into()])
        .flat_map(String::into_bytes)
        .collect()
}

/// A connection's answers, written from its own thread.
pub(super) struct Output {
    pub unsent: Vec<u8>,
    writer: WriteHalf<Stream>,
    runtime: Handle,
    closed: Stop,
}

impl Output {
    pub fn new(writer: WriteHalf<Stream>, runtime: Handle, closed: Stop) -> Self {
        Output { unsent: Vec::new(), writer, runtime, closed }
    }

    pub fn put(&mut self, kind: u8, body: &[u8]) {
        put(&mut self.unsent, kind, body);
    }

    pub fn is_full(&self) -> bool {
        self.unsent.len() >= PIECE_BYTES
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let Output { unsent, writer, runtime, closed } = self;
        let write = async { writer.write_all(unsent).await.and(writer.flush().await) };
        let written = runtime.block_on(closed.run_until_cancelled(write));
        unsent.clear();
        written.unwrap_or(Err(ErrorKind::BrokenPipe.into()))
    }
}

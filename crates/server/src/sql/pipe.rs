//! Carries a result from the thread that writes it to the response. A short result is held until
//! it is whole, so that its error has a status; a long one flows, no faster than it is read.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Write};
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use futures::StreamExt;
use futures::executor::block_on;
use penstock_engine::Stop;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::DropGuard;

use crate::failure::Failure;

const PIECE_BYTES: usize = 256 << 10;
/// Rows wait no longer than this for more to fill a piece.
const PATIENCE: Duration = Duration::from_millis(250);

pub(super) struct Pipe {
    /// What is not sent yet, and when something last was.
    unsent: RefCell<(Vec<u8>, Instant)>,
    pieces: mpsc::Sender<Bytes>,
    ending: oneshot::Sender<Ending>,
    stop: Stop,
}

/// The last bytes, and whether the result is whole with them.
type Ending = (Vec<u8>, Result<(), Failure>);

pub(super) struct Output {
    pieces: mpsc::Receiver<Bytes>,
    ending: oneshot::Receiver<Ending>,
    /// When the caller goes away this is dropped, which stops the query.
    _reader: DropGuard,
}

pub(super) fn open(stop: &Stop, wanted: DropGuard) -> (Pipe, Output) {
    let (pieces, ending) = (mpsc::channel(2), oneshot::channel());
    let unsent = RefCell::new((Vec::new(), Instant::now()));
    let pipe = Pipe { unsent, pieces: pieces.0, ending: ending.0, stop: stop.clone() };
    (pipe, Output { pieces: pieces.1, ending: ending.1, _reader: wanted })
}

impl Pipe {
    fn send(&self) -> io::Result<()> {
        let (piece, _) = self.unsent.replace((Vec::with_capacity(PIECE_BYTES), Instant::now()));
        match block_on(self.stop.run_until_cancelled(self.pieces.send(piece.into()))) {
            Some(Ok(())) => Ok(()),
            _ => Err(ErrorKind::BrokenPipe.into()),
        }
    }

    /// For before a wait. If the reader has gone, the query is being stopped anyway.
    pub fn send_if_stale(&self) {
        let is_stale = matches!(&*self.unsent.borrow(), (unsent, sent) if !unsent.is_empty() && sent.elapsed() > PATIENCE);
        is_stale.then(|| self.send());
    }

    pub fn close(self, outcome: Result<(), Failure>) {
        let _ = self.ending.send((self.unsent.into_inner().0, outcome));
    }
}

impl Write for &Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsent.borrow().0.len() >= PIECE_BYTES {
            self.send()?;
        }
        self.unsent.borrow_mut().0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Output {
    async fn ending(&mut self) -> Ending {
        (&mut self.ending)
            .await
            .unwrap_or_else(|_| (Vec::new(), Err(Failure::internal("the query crashed"))))
    }

    /// `mark` gives the bytes that end a result which has failed on its way.
    pub async fn into_body(
        mut self,
        mark: impl FnOnce(&Failure) -> Vec<u8> + Send + 'static,
    ) -> Result<Body, Failure> {
        let Some(first) = self.pieces.recv().await else {
            let (whole, outcome) = self.ending().await;
            return outcome.map(|()| whole.into());
        };
        let rest = futures::stream::unfold(Some((self, mark)), async |state| {
            let (mut output, mark) = state?;
            if let Some(piece) = output.pieces.recv().await {
                return Some((vec![Some(piece)], Some((output, mark))));
            }
            let pieces = match output.ending().await {
                (last, Ok(())) => vec![Some(last.into())],
                (last, Err(failure)) => vec![Some([last, mark(&failure)].concat().into()), None],
            };
            Some((pieces, None))
        });
        let pieces =
            futures::stream::iter([Some(first)]).chain(rest.flat_map(futures::stream::iter));
        Ok(Body::from_stream(pieces.then(async |piece| match piece {
            Some(piece) => Ok(piece),
            None => {
                // An error discards what the connection has not written yet.
                tokio::time::sleep(PATIENCE).await;
                Err(io::Error::from(ErrorKind::ConnectionAborted))
            }
        })))
    }
}

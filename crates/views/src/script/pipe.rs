//! Our end of a pipe to a program. Something that the program started may hold the other end for
//! longer than the program lives.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};

const LONGEST_WAIT_MILLISECONDS: u8 = 20;
/// How long output may stay open and silent after the program has exited.
const LONGEST_LINGERING: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Life {
    pub has_exited: AtomicBool,
    /// Its process group has been killed.
    pub has_ended: AtomicBool,
}

pub(super) struct Pipe<'a, T> {
    end: T,
    life: &'a Life,
}

impl<'a, T: AsFd> Pipe<'a, T> {
    pub fn new(end: T, life: &'a Life) -> io::Result<Self> {
        fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Pipe { end, life })
    }

    /// `None` once nothing more can come of `step`.
    fn patiently(
        &mut self,
        ready: PollFlags,
        mut step: impl FnMut(&mut T) -> io::Result<usize>,
    ) -> io::Result<Option<usize>> {
        let mut lingers_since = None::<Instant>;
        loop {
            // Read before the step, so that the program's last bytes are not missed.
            let has_ended = self.life.has_ended.load(Ordering::SeqCst);
            match step(&mut self.end) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(None),
                Err(error) if error.kind() == ErrorKind::WouldBlock && has_ended => {
                    return Ok(None);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    lingers_since = lingers_since
                        .or_else(|| self.life.has_exited.load(Ordering::SeqCst).then(Instant::now));
                    if lingers_since.is_some_and(|it| it.elapsed() > LONGEST_LINGERING) {
                        return Err(io::Error::other(
                            "a process that it left running holds the stream open",
                        ));
                    }
                    let _ = poll(
                        &mut [PollFd::new(self.end.as_fd(), ready)],
                        LONGEST_WAIT_MILLISECONDS,
                    );
                }
                outcome => return outcome.map(Some),
            }
        }
    }
}

impl<T: Read + AsFd> Read for Pipe<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.patiently(PollFlags::POLLIN, |end| end.read(buffer))?.unwrap_or(0))
    }
}

impl<T: Write + AsFd> Write for Pipe<'_, T> {
    /// A program need not read all of its input.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.patiently(PollFlags::POLLOUT, |end| end.write(bytes))?.unwrap_or(bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

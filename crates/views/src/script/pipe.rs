//! Our end of a pipe to a program. It ends when the program has, even if something that the program
//! started still holds the other end.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};

const LONGEST_WAIT_MILLISECONDS: u8 = 20;

pub(super) struct Pipe<'a, T> {
    end: T,
    has_ended: &'a AtomicBool,
}

impl<'a, T: AsFd> Pipe<'a, T> {
    pub fn new(end: T, has_ended: &'a AtomicBool) -> io::Result<Self> {
        fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Pipe { end, has_ended })
    }

    /// `None` once nothing more can come of `step`.
    fn patiently(
        &mut self,
        ready: PollFlags,
        mut step: impl FnMut(&mut T) -> io::Result<usize>,
    ) -> io::Result<Option<usize>> {
        loop {
            // Read before the step, so that the program's last bytes are not missed.
            let has_ended = self.has_ended.load(Ordering::SeqCst);
            match step(&mut self.end) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(None),
                Err(error) if error.kind() == ErrorKind::WouldBlock && has_ended => {
                    return Ok(None);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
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

//! One run of a program, with all three of its streams kept moving.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use penstock_project::Script;
use penstock_timeline::Period;

use super::ScriptFailure;

const STDERR_KEPT: usize = 1 << 20;
const OUTPUT_KEPT: usize = 16 << 20;
const WATCH_EVERY: Duration = Duration::from_millis(20);
/// A program that dies in the middle of a row has malformed output too, but its death is the news.
const TIME_TO_DIE: Duration = Duration::from_millis(200);

/// `why` is empty in the result if all went well.
pub(super) fn run(
    script: &Script,
    environment: &[(&str, String)],
    feed: impl FnOnce(&mut dyn Write) -> Result<()> + Send,
    read: impl FnOnce(&mut dyn Read) -> Result<()>,
    is_stopped: &(dyn Fn() -> bool + Sync),
) -> ScriptFailure {
    let program = &script.command[0];
    let mut command = Command::new(if program.contains('/') {
        script.folder.join(program)
    } else {
        program.into()
    });
    command
        .args(&script.command[1..])
        .current_dir(&script.folder)
        .envs(environment.iter().cloned());
    // In a group of its own, so that what it starts can be ended with it.
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            return ScriptFailure {
                why: format!("cannot be started: {error}"),
                ..Default::default()
            };
        }
    };
    let group = Pid::from_raw(child.id() as i32);
    let kill = move || _ = killpg(group, Signal::SIGKILL);
    let streams = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (Some(mut stdin), Some(stdout), Some(stderr)) = streams else {
        unreachable!("all are piped")
    };
    let (started, timeout) = (Instant::now(), Duration::from_micros(script.timeout as u64));
    std::thread::scope(|scope| {
        let (running, has_ended) = channel::<()>();
        let watchdog = scope.spawn(move || {
            while has_ended.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
                if started.elapsed() > timeout || is_stopped() {
                    kill();
                    return true;
                }
            }
            false
        });
        let feeder = std::thread::Builder::new().stack_size(penstock_query::STACK_BYTES);
        let feeder = feeder.spawn_scoped(scope, move || feed(&mut stdin).inspect_err(|_| kill()));
        let feeder = feeder.inspect_err(|_| kill());
        let stderr = scope.spawn(|| end_of(stderr));
        let mut output = Recording { stream: stdout, start: Vec::new() };
        let malformed = read(&mut output).err();
        let since = Instant::now();
        while malformed.is_some()
            && since.elapsed() < TIME_TO_DIE
            && matches!(child.try_wait(), Ok(None))
        {
            std::thread::sleep(WATCH_EVERY / 4);
        }
        let is_ended_here = malformed.is_some() && matches!(child.try_wait(), Ok(None));
        is_ended_here.then(kill);
        let status = child.wait();
        kill();
        drop(running);
        let fed = feeder.map_err(anyhow::Error::from).and_then(join);
        let why = match (join(watchdog), fed, status, malformed) {
            (true, ..) => format!("ran past its `timeout` of {}", Period::micros(script.timeout)),
            (_, Err(error), ..) => format!("cannot be given its rows: {error:#}"),
            (_, _, Err(error), _) => format!("cannot be waited for: {error}"),
            (_, _, Ok(status), _) if !status.success() && !is_ended_here => {
                format!("failed with {status}")
            }
            (.., Some(error)) => format!("wrote malformed output: {error:#}"),
            _ => String::new(),
        };
        ScriptFailure { why, stderr: join(stderr), output: output.start }
    })
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn end_of(mut stream: impl Read) -> Vec<u8> {
    let (mut end, mut buffer) = (VecDeque::new(), [0; 8 << 10]);
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        end.extend(&buffer[..length]);
        end.drain(..end.len().saturating_sub(STDERR_KEPT));
    }
    end.into()
}

struct Recording<R> {
    stream: R,
    start: Vec<u8>,
}

impl<R: Read> Read for Recording<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.start.extend_from_slice(&buffer[..length.min(OUTPUT_KEPT - self.start.len())]);
        Ok(length)
    }
}

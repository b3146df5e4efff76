//! One run of a program, with all three of its streams kept moving.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use penstock_project::Script;
use penstock_timeline::Period;

use super::ScriptFailure;
use super::pipe::{Life, Pipe};

const STDERR_KEPT: usize = 1 << 20;
const OUTPUT_KEPT: usize = 16 << 20;
const WATCH_EVERY: Duration = Duration::from_millis(2);
/// A program that dies in the middle of a row has malformed output too, but its death is the news.
const TIME_TO_DIE: Duration = Duration::from_millis(200);

/// A process group, so that what a program starts is ended with it.
struct Group(Child);

impl Group {
    /// Its leader waits for a pipe to close, which it does however Penstock ends, even by SIGKILL.
    fn new() -> io::Result<Self> {
        let mut leader = Command::new("/bin/sh");
        leader.args(["-c", "read -r nothing; kill -s KILL 0"]).env_clear().process_group(0);
        leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Group)
    }

    fn id(&self) -> i32 {
        self.0.id() as i32
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.id()), Signal::SIGKILL);
        let _ = self.0.wait();
    }
}

enum End {
    Exited(io::Result<ExitStatus>),
    TimedOut,
    GivenUp,
}

/// `why` is empty in the result if all went well.
pub(super) fn run(
    script: &Script,
    environment: &[(&str, String)],
    feed: impl FnOnce(&mut dyn Write) -> Result<()> + Send,
    read: impl FnOnce(&mut dyn Read) -> Result<()>,
    is_stopped: &(dyn Fn() -> bool + Sync),
) -> ScriptFailure {
    let (life, is_useless, is_read) =
        (&Life::default(), &AtomicBool::new(false), &AtomicBool::new(false));
    let attended = std::thread::scope(|scope| {
        let group = Group::new()?;
        let mut child =
            command(script).envs(environment.iter().cloned()).process_group(group.id()).spawn()?;
        let streams = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(stdin), Some(stdout), Some(stderr)) = streams else {
            unreachable!("all are piped")
        };
        let (mut stdin, stdout, stderr) =
            (Pipe::new(stdin, life)?, Pipe::new(stdout, life)?, Pipe::new(stderr, life)?);
        let watchdog = scope.spawn(move || {
            // What it has started, such as a `tee`, may still have rows to write.
            let exit = || {
                let status = child.try_wait().transpose()?;
                life.has_exited.store(true, Ordering::SeqCst);
                let is_over = is_read.load(Ordering::SeqCst)
                    || !status.as_ref().is_ok_and(ExitStatus::success);
                is_over.then_some(status)
            };
            let end = watch(exit, script, is_useless, is_stopped);
            drop(group);
            // It may have left the group.
            let _ = child.kill().and_then(|()| child.wait());
            life.has_ended.store(true, Ordering::SeqCst);
            end
        });
        let give_up = || is_useless.store(true, Ordering::SeqCst);
        let feeder = std::thread::Builder::new().stack_size(penstock_query::STACK_BYTES);
        let feeder =
            feeder.spawn_scoped(scope, move || feed(&mut stdin).inspect_err(|_| give_up()));
        let (feeder, stderr) = (feeder.inspect_err(|_| give_up())?, scope.spawn(|| end_of(stderr)));
        let mut output = Recording { stream: stdout, start: Vec::new() };
        let malformed = read(&mut output).inspect_err(|_| give_up());
        is_read.store(true, Ordering::SeqCst);
        let why = match (join(watchdog), join(feeder), malformed) {
            (End::TimedOut, ..) => {
                format!("ran past its `timeout` of {}", Period::micros(script.timeout))
            }
            (_, Err(error), _) => format!("cannot be given its rows: {error:#}"),
            (End::Exited(Err(error)), ..) => format!("cannot be waited for: {error}"),
            (End::Exited(Ok(status)), ..) if !status.success() => match status.code() {
                Some(code) => format!("exited with status {code}"),
                None => format!("was ended by {status}").replace("signal:", "signal"),
            },
            (.., Err(error)) => format!("wrote malformed output: {error:#}"),
            (End::GivenUp, ..) => "was stopped".into(),
            _ => String::new(),
        };
        io::Result::Ok(ScriptFailure { why, stderr: join(stderr), output: output.start })
    });
    attended.unwrap_or_else(|error| ScriptFailure {
        why: format!("cannot be started: {error}"),
        ..Default::default()
    })
}

fn command(script: &Script) -> Command {
    let program = &script.command[0];
    let mut command = Command::new(if program.contains('/') {
        script.folder.join(program)
    } else {
        program.into()
    });
    command.args(&script.command[1..]).current_dir(&script.folder);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn watch(
    mut exit: impl FnMut() -> Option<io::Result<ExitStatus>>,
    script: &Script,
    is_useless: &AtomicBool,
    is_stopped: &dyn Fn() -> bool,
) -> End {
    let (started, mut useless_since) = (Instant::now(), None::<Instant>);
    loop {
        if let Some(status) = exit() {
            return End::Exited(status);
        }
        useless_since =
            useless_since.or_else(|| is_useless.load(Ordering::SeqCst).then(Instant::now));
        if is_stopped() || useless_since.is_some_and(|it| it.elapsed() > TIME_TO_DIE) {
            return End::GivenUp;
        }
        if started.elapsed() > Duration::from_micros(script.timeout as u64) {
            return End::TimedOut;
        }
        std::thread::sleep(WATCH_EVERY.max(started.elapsed() / 100).min(TIME_TO_DIE / 4));
    }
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

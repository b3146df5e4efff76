//! Sends the lines of a file to a server, round and round, and prints what came of it as JSON. It
//! shares the server's cores, so it speaks just enough HTTP and spends little.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use chrono::Utc;
use clap::Parser;
use serde_json::{Value, json};

#[derive(Parser)]
struct Options {
    /// HOST:PORT
    address: String,
    table: String,
    file: std::path::PathBuf,
    #[arg(long)]
    seconds: f64,
    #[arg(long, default_value_t = 1)]
    connections: usize,
    /// In each request
    #[arg(long, default_value_t = 1)]
    lines: usize,
    /// Lines a second [default: as many as are taken]
    #[arg(long)]
    rate: Option<f64>,
    /// In each line, the present time overwrites what follows this text
    #[arg(long)]
    time_after: String,
    #[arg(long)]
    time_format: String,
}

#[derive(Default)]
struct Tally {
    accepted: u64,
    refused: u64,
    latencies: Vec<Duration>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let content = fs_err::read(&options.file)?;
    let lines: Vec<&[u8]> = content.split_inclusive(|byte| *byte == b'\n').collect();
    let mut bodies: Vec<Body> = lines
        .chunks_exact(options.lines)
        .map(|it| Body::new(it, &options))
        .collect::<Result<_>>()?;
    let share =
        Some(bodies.len() / options.connections).filter(|it| *it > 0).context("too few lines")?;
    let started = Instant::now();
    let tallies = std::thread::scope(|scope| {
        let shares = bodies.chunks_exact_mut(share).take(options.connections).enumerate();
        let options = &options;
        let threads: Vec<_> = shares
            .map(|(id, own)| scope.spawn(move || produce(options, id, own, started)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    let seconds = started.elapsed().as_secs_f64();
    let mut latencies: Vec<Duration> =
        tallies.iter().flat_map(|it| it.latencies.iter().copied()).collect();
    latencies.sort();
    let percentile =
        |part: usize| latencies.get(latencies.len() * part / 100).map(Duration::as_secs_f64);
    let report = json!({
        "seconds": seconds,
        "requests": latencies.len(),
        "accepted": tallies.iter().map(|it| it.accepted).sum::<u64>(),
        "refused": tallies.iter().map(|it| it.refused).sum::<u64>(),
        "median_seconds": percentile(50),
        "p99_seconds": percentile(99),
    });
    println!("{report}");
    Ok(())
}

struct Body {
    bytes: Vec<u8>,
    times_at: Vec<usize>,
}

impl Body {
    fn new(lines: &[&[u8]], options: &Options) -> Result<Self> {
        let mut body = Body { bytes: Vec::new(), times_at: Vec::new() };
        for line in lines {
            let at = memchr::memmem::find(line, options.time_after.as_bytes())
                .context("a line has no time")?;
            body.times_at.push(body.bytes.len() + at + options.time_after.len());
            body.bytes.extend_from_slice(line);
        }
        Ok(body)
    }
}

fn produce(options: &Options, id: usize, bodies: &mut [Body], started: Instant) -> Result<Tally> {
    let mut stream = BufReader::new(TcpStream::connect(&options.address)?);
    stream.get_ref().set_nodelay(true)?;
    let (mut tally, run) = (Tally::default(), Utc::now().timestamp_micros());
    for number in 0.. {
        let due = options.rate.map_or(0.0, |rate| {
            ((number * options.connections + id) * options.lines) as f64 / rate
        });
        std::thread::sleep(Duration::from_secs_f64(due).saturating_sub(started.elapsed()));
        if started.elapsed().as_secs_f64() >= options.seconds {
            break;
        }
        let (body, now) = (
            &mut bodies[number % bodies.len()],
            Utc::now().format(&options.time_format).to_string(),
        );
        for &at in &body.times_at {
            body.bytes[at..at + now.len()].copy_from_slice(now.as_bytes());
        }
        let head = format!(
            "POST /v1/tables/{}/events HTTP/1.1\r\nHost: {}\r\nIdempotency-Key: {run}-{id}-{number}\r\nContent-Length: {}\r\n\r\n",
            options.table,
            options.address,
            body.bytes.len()
        );
        let sent = Instant::now();
        tally.accepted += loop {
            match exchange(
                &mut stream,
                &mut [IoSlice::new(head.as_bytes()), IoSlice::new(&body.bytes)],
            )? {
                Ok(accepted) => break accepted,
                Err(wait) => std::thread::sleep(wait),
            }
            tally.refused += 1;
        };
        tally.latencies.push(sent.elapsed());
    }
    Ok(tally)
}

/// How many events were accepted, or how long to wait before trying again.
fn exchange(
    stream: &mut BufReader<TcpStream>,
    mut request: &mut [IoSlice],
) -> Result<Result<u64, Duration>> {
    while !request.is_empty() {
        let written = stream.get_mut().write_vectored(request)?;
        IoSlice::advance_slices(&mut request, written);
    }
    let mut head = String::new();
    while stream.read_line(&mut head)? > 2 {}
    let number =
        |name: &str| head.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
    let mut reply = vec![0; number("content-length: ").context("the connection closed")? as usize];
    stream.read_exact(&mut reply)?;
    let reply: Value = serde_json::from_slice(&reply)?;
    match (reply["accepted"].as_u64(), number("retry-after: ")) {
        (Some(accepted), _) => Ok(Ok(accepted)),
        (_, Some(seconds)) => Ok(Err(Duration::from_secs(seconds))),
        _ => bail!("{reply}"),
    }
}

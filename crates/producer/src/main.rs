//! Sends the lines of a file to a server, round and round, and prints what came of it as JSON. It
//! shares the server's cores, so it speaks just enough HTTP and spends little.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use chrono::Utc;
use chrono::format::StrftimeItems;
use clap::Parser;
use futures::TryStreamExt;
use futures::stream::FuturesUnordered;
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::sleep;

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
    let shares = bodies.chunks_exact_mut(share).take(options.connections).enumerate();
    let producers = shares.map(|(id, own)| produce(&options, id, own, started));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tallies: Vec<Tally> =
        runtime.block_on(producers.collect::<FuturesUnordered<_>>().try_collect())?;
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

async fn produce(
    options: &Options,
    id: usize,
    bodies: &mut [Body],
    started: Instant,
) -> Result<Tally> {
    let mut stream = BufReader::new(TcpStream::connect(&options.address).await?);
    stream.get_ref().set_nodelay(true)?;
    let (mut tally, run) = (Tally::default(), Utc::now().timestamp_micros());
    let time_format = StrftimeItems::new(&options.time_format).parse()?;
    for number in 0.. {
        let due = options.rate.map_or(0.0, |rate| {
            ((number * options.connections + id) * options.lines) as f64 / rate
        });
        if let Some(early) = Duration::from_secs_f64(due).checked_sub(started.elapsed()) {
            sleep(early).await;
        }
        if started.elapsed().as_secs_f64() >= options.seconds {
            break;
        }
        let (body, now) = (
            &mut bodies[number % bodies.len()],
            Utc::now().format_with_items(time_format.iter()).to_string(),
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
            )
            .await?
            {
                Ok(accepted) => break accepted,
                Err(wait) => sleep(wait).await,
            }
            tally.refused += 1;
        };
        tally.latencies.push(sent.elapsed());
    }
    Ok(tally)
}

/// How many events were accepted, or how long to wait before trying again.
async fn exchange(
    stream: &mut BufReader<TcpStream>,
    mut request: &mut [IoSlice<'_>],
) -> Result<Result<u64, Duration>> {
    while !request.is_empty() {
        let written = stream.get_mut().write_vectored(request).await?;
        IoSlice::advance_slices(&mut request, written);
    }
    let mut head = String::new();
    while stream.read_line(&mut head).await? > 2 {}
    let number =
        |name: &str| head.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
    let mut reply = vec![0; number("content-length: ").context("the connection closed")? as usize];
    stream.read_exact(&mut reply).await?;
    #[derive(Deserialize)]
    struct Receipt {
        accepted: u64,
    }
    match serde_json::from_slice(&reply) {
        Ok(Receipt { accepted }) => Ok(Ok(accepted)),
        Err(_) if let Some(seconds) = number("retry-after: ") => {
            Ok(Err(Duration::from_secs(seconds)))
        }
        Err(_) => bail!("{}", String::from_utf8_lossy(&reply)),
    }
}

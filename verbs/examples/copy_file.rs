//! Copies a file from one process to another by RDMA read.
//!
//! `cargo run --release --example copy_file -- FROM TO`
//!
//! This process exposes the file and then only waits. A second one pulls it, a few chunks at a
//! time, and sends back the checksum of what it wrote.

#![forbid(unsafe_code)]

use ferroce::{
    Access, Buffer, CompletionQueue, Connection, Device, ErrorKind, Listener, RemoteSlice, Request,
};
use std::error::Error;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CHUNK: usize = 1 << 20;
const CHUNKS_IN_FLIGHT: usize = 4;
const PATIENCE: Duration = Duration::from_secs(30);
const PULL: &str = "--pull";

fn main() -> ExitCode {
    let result = match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [flag, address, to] if flag == PULL => pull(&address.to_string_lossy(), to.as_ref()),
        [from, to] => offer(from.as_ref(), to.as_ref()),
        _ => {
            eprintln!("usage: copy_file FROM TO");
            return ExitCode::from(2);
        }
    };
    result.map_or_else(
        |error| {
            eprintln!("copy_file: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Waits for a request to succeed, and returns its buffer.
fn finish(cq: &mut CompletionQueue) -> Result<Option<Buffer>> {
    let completion = cq.next(PATIENCE)?;
    completion.check()?;
    Ok(completion.into_buffer())
}

fn offer(from: &Path, to: &Path) -> Result<()> {
    let bytes = fs::read(from).map_err(|error| format!("cannot read {from:?}: {error}"))?;
    let checksum = crc32fast::hash(&bytes);

    let device = Device::open()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = pd.queue_pair(&cq).build()?;
    let file = pd.expose(Access::REMOTE_READ).register(bytes)?;
    qp.receive(0, pd.buffer(4)?)?;

    let start = Instant::now();
    let listener = Listener::bind(&device, "localhost:0")?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command.args([PULL, &listener.local_addr().to_string()]).arg(to).spawn()?;
    let request = loop {
        match listener.next(Duration::from_millis(100)) {
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
            Err(_) if child.try_wait()?.is_some() => return Err("the other process failed".into()),
            Err(error) if start.elapsed() > PATIENCE => return Err(error.into()),
            Err(_) => {}
            Ok(request) => break request,
        }
    };
    request.accept(&mut qp, &file.remote().to_bytes(), PATIENCE)?;

    // The reads need nothing of this thread.
    if !child.wait()?.success() {
        return Err("the other process failed".into());
    }
    if finish(&mut cq)?.as_deref() != Some(&checksum.to_be_bytes()) {
        return Err("the copy has another checksum than the original".into());
    }
    let (length, name) = (file.len(), &device.info().name);
    println!("copied {length} bytes over {name} in {:.2?}, CRC-32 {checksum:08x}", start.elapsed());
    Ok(())
}

fn pull(address: &str, to: &Path) -> Result<()> {
    let device = Device::open()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = pd.queue_pair(&cq).build()?;
    let connection = Connection::connect(&mut qp, address, &[], PATIENCE)?;
    let file = RemoteSlice::from_bytes(connection.private_data()[..20].try_into()?);
    let mut output = File::create(to).map_err(|error| format!("cannot create {to:?}: {error}"))?;

    let mut idle: Vec<_> = pd.buffer(CHUNK * CHUNKS_IN_FLIGHT)?.into_chunks(CHUNK).collect();
    let (mut asked, mut written, mut checksum) = (0, 0, crc32fast::Hasher::new());
    while written < file.len() {
        while asked < file.len()
            && let Some(mut buffer) = idle.pop()
        {
            buffer.set_len(CHUNK.min(file.len() - asked));
            qp.post(Request::read(buffer, file.slice(asked..)))?;
            asked += CHUNK;
        }
        // Reads complete in order.
        let buffer = finish(&mut cq)?.ok_or("no buffer")?;
        output.write_all(&buffer).map_err(|error| format!("cannot write {to:?}: {error}"))?;
        checksum.update(&buffer);
        written += buffer.len();
        idle.push(buffer);
    }
    qp.post(Request::send(&checksum.finalize().to_be_bytes()))?;
    finish(&mut cq).map(drop)
}

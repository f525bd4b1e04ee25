//! A key-value store whose server takes no part in reads.
//!
//! The server exposes a hash table, read-only, and tells each client where it is as it accepts the
//! connection. A GET probes the table by RDMA read. A PUT sends a whole slot, which the server
//! stores and answers. A read that races with a store fails the slot's checksum, and is repeated.
//!
//! With no arguments it runs a server and four clients, which check every value. Between processes,
//! give it `serve ADDRESS`, `put ADDRESS KEY VALUE` or `get ADDRESS KEY`. Try `localhost:7471`.

use ferroce::{
    Access, Buffer, CompletionQueue, Connection, ConnectionRequest, Device, ErrorKind,
    ExposedMemory, Listener, Operation, ProtectionDomain, QueuePair, RemoteSlice, Request,
};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, process, thread};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;
/// The lock orders the server's threads. Clients read without it.
type Table = Mutex<ExposedMemory>;

const TIMEOUT: Duration = Duration::from_secs(10);
const ROUNDS: [usize; 4] = [500, 1000, 1500, 2000]; // Some clients leave while others work.
const MAX_KEY: usize = 32;
const MAX_VALUE: usize = 214;
const SLOTS: usize = 251;
/// A slot is a checksum of its other bytes, the two lengths, the key, the value and padding.
const SLOT: usize = 8 + 2 + MAX_KEY + MAX_VALUE;

/// FNV, starting from zero, so that zeroed memory is a valid slot with no key: a free one.
fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The offsets at which `key` may be, in order. Nothing is deleted, so a free slot ends a search.
fn probes(key: &[u8]) -> impl Iterator<Item = usize> {
    let home = hash(key) as usize % SLOTS;
    (0..SLOTS).map(move |step| (home + step) % SLOTS * SLOT)
}

fn check_length(name: &str, text: &str, min: usize, max: usize) -> Result<()> {
    let error = || format!("the {name} has {} bytes, and may have {min} to {max}", text.len());
    if (min..=max).contains(&text.len()) { Ok(()) } else { Err(error().into()) }
}

fn encode(key: &str, value: &str, slot: &mut [u8]) {
    let (checksum, body) = slot.split_at_mut(8);
    let entry = [&[key.len() as u8, value.len() as u8], key.as_bytes(), value.as_bytes()].concat();
    body.fill(0);
    body[..entry.len()].copy_from_slice(&entry);
    checksum.copy_from_slice(&hash(body).to_be_bytes());
}

/// The key and the value, unless the slot is torn or malformed.
fn decode(slot: &[u8]) -> Option<(&[u8], &[u8])> {
    let (checksum, body) = slot.split_first_chunk()?;
    let (&[key_length, value_length], rest) = body.split_first_chunk()?;
    let (key, rest) = rest.split_at_checked(key_length.into())?;
    let value = rest.get(..value_length.into())?;
    (slot.len() == SLOT && *checksum == hash(body).to_be_bytes()).then_some((key, value))
}

/// Gives each client a thread and its own queues, so that one that fails disturbs no other.
fn serve(device: &Device, listener: &Listener) -> Result<()> {
    let pd = device.protection_domain()?;
    let table = Arc::new(Mutex::new(pd.expose(Access::REMOTE_READ).allocate(SLOTS * SLOT)?));
    loop {
        let request = listener.next(Duration::MAX)?;
        let (pd, table, peer) = (pd.clone(), table.clone(), request.peer_addr());
        let report = move |error| eprintln!("{peer}: {error}");
        thread::spawn(move || session(&pd, &table, request).unwrap_or_else(report));
    }
}

fn session(pd: &ProtectionDomain, table: &Table, request: ConnectionRequest) -> Result<()> {
    let mut cq = pd.device().completion_queue(256)?;
    let mut qp = pd.queue_pair(&cq).build()?;
    qp.receive(0, pd.buffer(SLOT)?)?;
    let remote = table.lock().unwrap().remote();
    request.accept(&mut qp, &remote.to_bytes(), TIMEOUT)?;
    loop {
        let completion = cq.next(Duration::MAX)?;
        match completion.check() {
            Err(error) if error.kind() == ErrorKind::Flushed => return Ok(()), // It has left or died.
            result => result?,
        }
        if completion.operation().is_receive() {
            let reply = store(&table.lock().unwrap(), completion.data()).err().unwrap_or("");
            qp.receive(0, completion.into_memory())?;
            qp.post(Request::send(reply))?; // Inline: short text needs no buffer.
        }
    }
}

fn store(table: &ExposedMemory, slot: &[u8]) -> Result<(), &'static str> {
    let (key, _) = decode(slot).filter(|(key, _)| !key.is_empty()).ok_or("malformed request")?;
    let mut old = [0; SLOT];
    let place = probes(key).find(|&offset| {
        table.read(offset, &mut old);
        decode(&old).is_some_and(|(found, _)| found.is_empty() || found == key)
    });
    table.write(place.ok_or("the table is full")?, slot);
    Ok(())
}

struct Client {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair,
    table: RemoteSlice,
    spare: Vec<Buffer>, // Those that no request holds.
}

impl Client {
    fn connect(device: &Device, address: &str) -> Result<Self> {
        let pd = device.protection_domain()?;
        let cq = device.completion_queue(256)?;
        let mut qp = pd.queue_pair(&cq).build()?;
        let connection = Connection::connect(&mut qp, address, &[], TIMEOUT)?;
        let table =
            RemoteSlice::from_bytes(connection.private_data()[..RemoteSlice::BYTES].try_into()?);
        if table.len() != SLOTS * SLOT {
            return Err(format!("{address} is not a key-value store").into());
        }
        Ok(Self { pd, cq, qp, table, spare: Vec::new() })
    }

    fn buffer(&mut self) -> ferroce::Result<Buffer> {
        self.spare.pop().map_or_else(|| self.pd.buffer(SLOT), Ok)
    }

    /// Waits for a completion and keeps its buffer. Returns its operation and a copy of its bytes.
    fn complete(&mut self) -> Result<(Operation, Vec<u8>)> {
        let completion = self.cq.next(TIMEOUT)?;
        completion.check()?;
        let outcome = (completion.operation(), completion.data().to_vec());
        self.spare.extend(completion.into_buffer());
        Ok(outcome)
    }

    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        check_length("key", key, 1, MAX_KEY)?;
        check_length("value", value, 0, MAX_VALUE)?;
        let (mut slot, reply) = (self.buffer()?, self.buffer()?);
        encode(key, value, &mut slot);
        self.qp.receive(0, reply)?;
        self.qp.post(Request::send(slot))?;
        // The send and the receive complete in either order. An empty reply means success.
        for (operation, bytes) in [self.complete()?, self.complete()?] {
            if operation.is_receive() && !bytes.is_empty() {
                return Err(String::from_utf8_lossy(&bytes).into());
            }
        }
        Ok(())
    }

    fn get(&mut self, key: &str) -> Result<Option<String>> {
        check_length("key", key, 1, MAX_KEY)?;
        let deadline = Instant::now() + TIMEOUT;
        for offset in probes(key.as_bytes()) {
            loop {
                let into = self.buffer()?;
                self.qp.post(Request::read(into, self.table.slice(offset..offset + SLOT)))?;
                match decode(&self.complete()?.1) {
                    Some(([], _)) => return Ok(None),
                    Some((found, _)) if found != key.as_bytes() => break,
                    Some((_, value)) => return Ok(Some(str::from_utf8(value)?.into())),
                    None if Instant::now() < deadline => thread::yield_now(), // Torn: read again.
                    None => return Err("a slot stays torn".into()),
                }
            }
        }
        Ok(None)
    }
}

/// Reads back keys of its own, and fights with the other clients over one more.
fn exercise(mut client: Client, id: usize) -> Result<()> {
    let letters = ["a", "b", "c", "d"].map(|letter| letter.repeat(MAX_VALUE));
    for round in 0..ROUNDS[id] {
        let (key, value) = (format!("key {id}.{}", round % 50), format!("value {id}.{round}"));
        client.put(&key, &value)?;
        client.put("shared", &letters[id])?;
        let (own, shared) = (client.get(&key)?, client.get("shared")?.unwrap_or_default());
        if own != Some(value) || !letters.contains(&shared) {
            return Err(format!("client {id} read {own:?} and {shared:?} in round {round}").into());
        }
    }
    Ok(())
}

fn demonstrate(device: Device) -> Result<()> {
    let listener = Listener::bind(&device, "localhost:0")?;
    let (address, server) = (listener.local_addr().to_string(), device.clone());
    thread::spawn(move || serve(&server, &listener).inspect_err(|error| eprintln!("{error}")));
    let clients = [0, 1, 2, 3].map(|id| {
        let (device, address) = (device.clone(), address.clone());
        thread::spawn(move || exercise(Client::connect(&device, &address)?, id))
    });
    clients.into_iter().try_for_each(|client| client.join().unwrap())?;
    let count = 2 * ROUNDS.iter().sum::<usize>();
    println!("4 clients made {count} PUTs and {count} GETs, and every value was right");
    Ok(())
}

fn run(arguments: &[&str]) -> Result<()> {
    let device = Device::open()?;
    match *arguments {
        [] => demonstrate(device),
        ["serve", address] => {
            let listener = Listener::bind(&device, address)?;
            println!("serving at {}", listener.local_addr());
            serve(&device, &listener)
        }
        ["put", address, key, value] => Client::connect(&device, address)?.put(key, value),
        ["get", address, key] => {
            println!("{}", Client::connect(&device, address)?.get(key)?.ok_or("no such key")?);
            Ok(())
        }
        _ => Err("give serve ADDRESS, put ADDRESS KEY VALUE, get ADDRESS KEY, or nothing".into()),
    }
}

fn main() {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let text: Option<Vec<_>> = arguments.iter().map(|argument| argument.to_str()).collect();
    if let Err(error) = text.map_or(Err("an argument is not UTF-8".into()), |text| run(&text)) {
        eprintln!("key_value: {error}");
        process::exit(1);
    }
}

#[test]
fn every_value_is_read_back() {
    run(&[]).unwrap();
}

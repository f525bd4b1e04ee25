//! Times batches of 2,000 scattered blocks of 4 to 64 KiB between two processes, and prints the bytes a second.
//!
//! The arguments are `engine` or `verbs`; `write` or `read`; `library` or `heap` memory; and the number of devices.
//! `verbs` posts the blocks by hand on one device, and spins on its CQ. `mooncake_blocks.py` moves the same blocks.

use anyhow::{Context, Result, bail, ensure};
use ferroce::transfer::{Block, Engine};
use ferroce::{
    Access, CompletionQueue, Connection, Device, ExposedMemory, Listener, ProtectionDomain,
    QueuePair, RemoteSlice, Request,
};
use ferroce_benches::typical;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::time::Duration;

const BLOCKS: usize = 2000;
const SLOT: usize = 64 << 10;
const BATCHES: usize = 50;
const DEPTH: u32 = 512;
const TIMEOUT: Duration = Duration::from_secs(30);

fn blocks() -> Vec<Block> {
    let block = |index: usize| {
        let (start, length) = (index * SLOT, 4096 * (1 + index * 7 % 16));
        Block::new(start..start + length, 0, index * 769 % BLOCKS * SLOT)
    };
    (0..BLOCKS).map(block).collect()
}

/// Memory whose every slot is filled with its number plus `first`.
fn arena(pd: &ProtectionDomain, is_heap: bool, first: u8) -> Result<ExposedMemory> {
    let (exposure, bytes) = (pd.expose(Access::REMOTE_READ | Access::REMOTE_WRITE), BLOCKS * SLOT);
    let memory =
        if is_heap { exposure.register(vec![0; bytes])? } else { exposure.allocate(bytes)? };
    (0..BLOCKS).for_each(|slot| memory.write(slot * SLOT, &[first.wrapping_add(slot as u8); SLOT]));
    Ok(memory)
}

fn queue_pair(pd: &ProtectionDomain) -> Result<(QueuePair, CompletionQueue)> {
    let cq = pd.device().completion_queue(DEPTH + 1)?;
    Ok((pd.queue_pair(&cq).send_depth(DEPTH).receive_depth(1).build()?, cq))
}

fn checksum(memory: &ExposedMemory, range: fn(&Block) -> std::ops::Range<usize>) -> u32 {
    let mut sum = crc32fast::Hasher::new();
    blocks().iter().for_each(|block| sum.update(&memory.slice(range(block)).to_vec()));
    sum.finalize()
}

/// Prints the address, and then the blocks' checksum once the standard input ends.
fn serve(engine: &Engine, by_hand: bool, is_heap: bool) -> Result<()> {
    let (store, (mut qp, _cq)) = (arena(engine.pd(), is_heap, 100)?, queue_pair(engine.pd())?);
    let listener = engine.listen("localhost:0", &engine.describe(&[("store", &store)])?)?;
    if by_hand {
        let listener = Listener::bind(engine.pd().device(), "localhost:0")?;
        println!("{}", listener.local_addr());
        listener.next(TIMEOUT)?.accept(&mut qp, &store.remote().to_bytes(), TIMEOUT)?;
    } else {
        println!("{}", listener.local_addr());
    }
    std::io::stdin().read_to_end(&mut Vec::new())?;
    println!("{}", checksum(&store, Block::remote));
    Ok(())
}

fn time_by_hand(
    pd: &ProtectionDomain,
    addr: &str,
    local: &ExposedMemory,
    is_write: bool,
) -> Result<f64> {
    let ((mut qp, mut cq), blocks) = (queue_pair(pd)?, blocks());
    let connection = Connection::connect(&mut qp, addr, &[], TIMEOUT)?;
    let store =
        RemoteSlice::from_bytes(*connection.private_data().first_chunk().context("no key")?);
    let mut move_all = || -> Result<()> {
        let (mut posted, mut done) = (0, 0);
        while done < BLOCKS {
            let mut batch = qp.batch();
            while posted < BLOCKS && batch.room() > 0 {
                let (ours, theirs) =
                    (local.slice(blocks[posted].local()), store.slice(blocks[posted].remote()));
                let request = if is_write {
                    Request::write(ours, theirs)
                } else {
                    Request::read(ours, theirs)
                };
                posted += 1;
                batch.push(if posted % 32 == 0 || posted == BLOCKS {
                    request
                } else {
                    request.unsignaled()
                })?;
            }
            batch.post()?;
            for completion in cq.poll()? {
                completion.check()?;
                done += 1;
            }
        }
        Ok(())
    };
    Ok(typical(BATCHES, |_| move_all().expect("a batch fails")))
}

fn time_engine(engine: &Engine, addr: &str, local: &ExposedMemory, is_write: bool) -> Result<f64> {
    let (peer, blocks) = (engine.connect(addr, TIMEOUT)?, blocks());
    let regions = peer.regions();
    let seconds = typical(BATCHES, |_| {
        let (memory, blocks) = (local.clone(), blocks.iter().cloned());
        let transfer = if is_write {
            peer.write(memory, &regions, blocks)
        } else {
            peer.read(memory, &regions, blocks)
        };
        transfer.timeout(TIMEOUT).wait().expect("a batch fails");
    });
    ensure!(peer.rails().iter().all(|rail| rail.bytes > 0), "a device was not used");
    Ok(seconds)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [way, direction, memory, count, role @ ..] = &arguments[..] else {
        bail!("give engine or verbs; write or read; library or heap; and the number of devices");
    };
    let (by_hand, is_write, is_heap, count) =
        (way == "verbs", direction == "write", memory == "heap", count.parse()?);
    let open = |index| Device::builder().devices(count).device(format!("soft{index}")).open();
    let engine = Engine::new(&(0..count).map(open).collect::<Result<Vec<_>, _>>()?)?;
    if !role.is_empty() {
        return serve(&engine, by_hand, is_heap);
    }
    let mut server = Command::new(std::env::current_exe()?);
    let mut server = server
        .args(&arguments)
        .arg("server")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(server.stdout.take().context("no pipe")?).lines();
    let (local, addr) = (arena(engine.pd(), is_heap, 0)?, lines.next().context("no address")??);
    let seconds = match by_hand {
        true => time_by_hand(engine.pd(), &addr, &local, is_write)?,
        false => time_engine(&engine, &addr, &local, is_write)?,
    };
    ensure!(server.wait()?.success(), "the server has failed");
    let theirs: u32 = lines.next().context("no checksum")??.parse()?;
    ensure!(theirs == checksum(&local, Block::local), "the two sides' blocks differ");
    println!(
        "{}",
        blocks().iter().map(|block| block.local().len()).sum::<usize>() as f64 / seconds
    );
    Ok(())
}

//! A block store, such as holds the KV cache of a language model, with clients on tokio.
//!
//! The server exposes its memory, and takes no part in the transfers. Each client stores batches of
//! scattered blocks, tells the server of each batch, and then fetches the blocks and checks them.
//!
//! With no arguments it runs a server and four clients. Between processes, give it `serve ADDRESS`
//! or `clients ADDRESS`. Try `localhost:7471`. Set `FERROCE_DEVICES=2` to spread the blocks over two
//! devices of the soft NIC.

use ferroce::transfer::{Block, Engine, Peer, PeerListener};
use ferroce::{Access, Device, ExposedMemory};
use std::time::Duration;
use std::{env, process};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TIMEOUT: Duration = Duration::from_secs(10);
const CLIENTS: usize = 4;
const BATCHES: u64 = 5;
/// A batch has this many blocks, of up to a slot each. Each client has twice as many slots in the store.
const BLOCKS: usize = 100;
const SLOT: usize = 64 << 10;

/// An engine on every device of the same kind as the default device.
fn start_engine() -> ferroce::Result<Engine> {
    let kind = Device::open()?.info().kind;
    let alike = ferroce::devices()?.into_iter().filter(|info| info.kind == kind);
    let devices: Vec<_> =
        alike.filter_map(|info| Device::builder().device(info.name).open().ok()).collect();
    Engine::new(&devices)
}

fn listen(engine: &Engine, address: &str) -> Result<(PeerListener, ExposedMemory)> {
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let store = engine.pd().expose(access).allocate(CLIENTS * 2 * BLOCKS * SLOT)?;
    Ok((engine.listen(address, &engine.describe(&[("store", &store)])?)?, store))
}

async fn serve(listener: PeerListener, _store: ExposedMemory) {
    loop {
        let peer = listener.accept_async().await;
        tokio::spawn(async move {
            loop {
                match peer.next_notification_async().await {
                    Ok(Some(note)) => {
                        println!("{} has stored {}", peer.addr(), note.escape_ascii())
                    }
                    Ok(None) => break,
                    Err(error) => break eprintln!("block_store: {error}"),
                }
            }
        });
    }
}

async fn client(engine: Engine, peer: Peer, id: usize) -> Result<()> {
    let (regions, mut random) = (peer.regions(), fastrand::Rng::new());
    let store = regions.index_of("store")?;
    let (mut stored, mut fetched) =
        (engine.pd().buffer(BLOCKS * SLOT)?, engine.pd().buffer(BLOCKS * SLOT)?);
    let mut slots = Vec::from_iter(id * 2 * BLOCKS..(id + 1) * 2 * BLOCKS);
    for batch in 0..BATCHES {
        random.shuffle(&mut slots);
        random.fill(&mut stored);
        let blocks = Vec::from_iter((0..BLOCKS).map(|index| {
            let (start, length) = (index * SLOT, 4096 * random.usize(1..=16));
            Block::new(start..start + length, store, slots[index] * SLOT)
        }));
        let note = format!("batch {batch} of client {id}");
        stored = peer.write(stored, &regions, blocks.clone()).notify(note).timeout(TIMEOUT).await?;
        fetched = peer.read(fetched, &regions, blocks.clone()).timeout(TIMEOUT).await?;
        if let Some(block) =
            blocks.iter().find(|block| stored[block.local()] != fetched[block.local()])
        {
            return Err(format!("client {id} has fetched the wrong bytes for {block:?}").into());
        }
    }
    Ok(())
}

/// The clients share one connection.
async fn clients(address: &str) -> Result<()> {
    let engine = start_engine()?;
    let peer = engine.connect_async(address, TIMEOUT).await?;
    let tasks = JoinSet::from_iter((0..CLIENTS).map(|id| client(engine.clone(), peer.clone(), id)));
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    for rail in peer.rails() {
        println!(
            "{} has carried {} bytes, and has failed {} times",
            rail.device, rail.bytes, rail.failures
        );
    }
    Ok(())
}

async fn run(arguments: &[&str]) -> Result<()> {
    match *arguments {
        [] => {
            let (listener, store) = listen(&start_engine()?, "localhost:0")?;
            let address = listener.local_addr().to_string();
            tokio::spawn(serve(listener, store));
            clients(&address).await
        }
        ["serve", address] => {
            let (listener, store) = listen(&start_engine()?, address)?;
            println!("serving at {}", listener.local_addr());
            serve(listener, store).await;
            Ok(())
        }
        ["clients", address] => clients(address).await,
        _ => Err("give serve ADDRESS, clients ADDRESS, or nothing".into()),
    }
}

#[tokio::main]
async fn main() -> process::ExitCode {
    let arguments =
        Vec::from_iter(env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()));
    let result = run(&Vec::from_iter(arguments.iter().map(String::as_str))).await;
    result.inspect_err(|error| eprintln!("block_store: {error}")).map_or(1, |()| 0).into()
}

#[tokio::test]
async fn every_block_is_fetched_as_it_was_stored() {
    run(&[]).await.unwrap();
}

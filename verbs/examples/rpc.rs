//! An RPC server on tokio, whose clients share one receive queue. A call reverses its bytes.
//!
//! Each call runs as a task, and its answer goes out of the call's own buffer. That buffer takes no
//! other call until then, so clients wait while the server is busy.
//!
//! With no arguments it runs a server and 50 clients, which check every answer. Between processes, give
//! it `serve ADDRESS` or `call ADDRESS TEXT`. Try `localhost:7471`.

use ferroce::{
    AsyncCompletionQueue, BufferPool, Connection, ConnectionEnd, Device, ProtectionDomain,
    QueuePair, Request, Server, ServerEvent,
};
use std::time::Duration;
use std::{env, process};
use tokio::task::JoinSet;
use tokio::time::timeout;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TIMEOUT: Duration = Duration::from_secs(10);
const MESSAGE_BYTES: usize = 1024;
const CLIENTS: usize = 50;
const CALLS: usize = 40;

fn listen(pd: &ProtectionDomain, address: &str) -> ferroce::Result<Server> {
    Server::builder(pd).buffers(64).message_bytes(MESSAGE_BYTES).max_clients(256).bind(address)
}

async fn serve(mut server: Server) -> Result<()> {
    loop {
        match server.next_async().await? {
            ServerEvent::Request(request) => {
                _ = server.accept(request, &[]).inspect_err(|error| eprintln!("rpc: {error}"));
            }
            ServerEvent::Message(client, mut call) => {
                tokio::spawn(async move {
                    call.reverse();
                    // A client may leave without its answer.
                    _ = client.send(call);
                });
            }
            ServerEvent::Closed(client, ConnectionEnd::Failed(error)) => {
                eprintln!("rpc: lost {}: {error}", client.addr());
            }
            _ => {}
        }
    }
}

struct Client {
    qp: QueuePair,
    cq: AsyncCompletionQueue,
    pool: BufferPool,
}

impl Client {
    async fn connect(pd: &ProtectionDomain, address: &str) -> Result<Self> {
        let cq = AsyncCompletionQueue::new(pd.device(), 2)?;
        let mut qp = pd.queue_pair(&cq).send_depth(1).receive_depth(1).build()?;
        timeout(TIMEOUT, Connection::connect_async(&mut qp, address, &[])).await??;
        Ok(Self { qp, cq, pool: pd.buffer_pool(2, MESSAGE_BYTES)? })
    }

    /// After a failure, the client must be dropped.
    async fn call(&mut self, body: &[u8]) -> Result<Vec<u8>> {
        let mut call = self.pool.take_async().await;
        call.get_mut(..body.len()).ok_or("the call is too long")?.copy_from_slice(body);
        self.qp.receive(0, self.pool.take_async().await)?;
        self.qp.post(Request::send(call.range(..body.len())))?;
        let mut answer = Vec::new();
        for _ in 0..2 {
            let done = timeout(TIMEOUT, self.cq.next()).await??;
            done.check()?;
            if done.operation().is_receive() {
                answer = done.data().to_vec();
            }
        }
        Ok(answer)
    }
}

async fn exercise(pd: ProtectionDomain, address: String) -> Result<()> {
    let mut client = Client::connect(&pd, &address).await?;
    for _ in 0..CALLS {
        let body =
            Vec::from_iter((0..fastrand::usize(1..=MESSAGE_BYTES)).map(|_| fastrand::u8(..)));
        if !client.call(&body).await?.iter().eq(body.iter().rev()) {
            return Err("an answer is wrong".into());
        }
    }
    Ok(())
}

async fn demonstrate(pd: ProtectionDomain) -> Result<()> {
    let server = listen(&pd, "localhost:0")?;
    let address = server.local_addr().to_string();
    let clients = JoinSet::from_iter((0..CLIENTS).map(|_| exercise(pd.clone(), address.clone())));
    tokio::select! {
        failure = serve(server) => failure?,
        results = clients.join_all() => results.into_iter().collect::<Result<()>>()?,
    }
    println!("{CLIENTS} clients made {} calls, and every answer was right", CLIENTS * CALLS);
    Ok(())
}

async fn run(arguments: &[&str]) -> Result<()> {
    let pd = Device::open()?.protection_domain()?;
    match *arguments {
        [] => demonstrate(pd).await,
        ["serve", address] => {
            let server = listen(&pd, address)?;
            println!("serving at {}", server.local_addr());
            serve(server).await
        }
        ["call", address, text] => {
            let answer = Client::connect(&pd, address).await?.call(text.as_bytes()).await?;
            println!("{}", answer.escape_ascii());
            Ok(())
        }
        _ => Err("give serve ADDRESS, call ADDRESS TEXT, or nothing".into()),
    }
}

#[tokio::main]
async fn main() -> process::ExitCode {
    let arguments =
        Vec::from_iter(env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()));
    let result = run(&Vec::from_iter(arguments.iter().map(String::as_str))).await;
    result.inspect_err(|error| eprintln!("rpc: {error}")).map_or(1, |()| 0).into()
}

#[tokio::test]
async fn every_answer_is_right() {
    run(&[]).await.unwrap();
}

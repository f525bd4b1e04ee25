//! What every device and link must do. `docs/reference/semantics.md` has the rules, by the numbers that the
//! names of the cases start with.

mod abuse;
mod bad_requests;
mod completions;
mod connections;
mod datagrams;
mod extensions;
mod fault_handlers;
mod lifecycle;
mod mapped;
mod missing_peers;
mod notification;
mod packets;
mod registration;
mod shared_receives;
mod signals;
mod small_sends;
mod streams;
mod transfers;
mod unmapped;
mod unreliable;
mod windows;

fn main() -> std::process::ExitCode {
    let modules = [
        transfers::cases(),
        small_sends::cases(),
        streams::cases(),
        mapped::cases(),
        bad_requests::cases(),
        missing_peers::cases(),
        completions::cases(),
        notification::cases(),
        shared_receives::cases(),
        lifecycle::cases(),
        connections::cases(),
        windows::cases(),
        datagrams::cases(),
        unreliable::cases(),
        registration::cases(),
        extensions::cases(),
        unmapped::cases(),
        fault_handlers::cases(),
        abuse::cases(),
        signals::cases(),
        packets::cases(),
    ];
    ferroce_tests::main(modules.concat())
}

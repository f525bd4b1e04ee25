//! The fabric, with a process for each rank. On the soft NIC every case runs on the local link, and
//! over packets of which 5% are lost. With `FERROCE_DEVICE` it runs on that device.

mod atomics;
mod collectives;
mod deadlines;
mod failures;
mod groups;
mod harness;
mod lanes;
mod litmus;
mod messages;
mod probes;
mod progress;
mod reports;
mod serial;
mod unexpected;
mod window_memory;
mod windows;

fn main() -> std::process::ExitCode {
    let modules = [
        windows::cases(),
        window_memory::cases(),
        atomics::cases(),
        reports::cases(),
        messages::cases(),
        unexpected::cases(),
        probes::cases(),
        collectives::cases(),
        groups::cases(),
        deadlines::cases(),
        lanes::cases(),
        progress::cases(),
        litmus::cases(),
        failures::cases(),
    ];
    harness::main(modules.concat())
}

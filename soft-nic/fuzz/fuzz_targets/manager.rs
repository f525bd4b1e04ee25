#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ferroce_soft_nic::fuzz::manager(bytes));

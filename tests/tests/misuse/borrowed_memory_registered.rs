fn misuse(pd: &ferroce::ProtectionDomain) -> ferroce::Buffer {
    let mut bytes = [0u8; 8];
    pd.register(&mut bytes[..]).unwrap()
}

fn main() {}

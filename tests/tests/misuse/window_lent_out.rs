fn race(window: &ferroce_fabric::Window<u8>) -> &[u8] {
    window.local()
}

fn main() {}

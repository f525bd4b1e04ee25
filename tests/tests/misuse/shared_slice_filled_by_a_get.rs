fn race(endpoint: &mut ferroce_fabric::Endpoint, window: &ferroce_fabric::Window<u8>, shared: &[u8]) {
    _ = endpoint.get(window.at(0, 0), shared);
}

fn main() {}

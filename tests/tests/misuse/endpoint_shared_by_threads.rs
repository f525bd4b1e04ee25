fn race(endpoint: &mut ferroce_fabric::Endpoint) {
    std::thread::scope(|scope| {
        scope.spawn(|| endpoint.barrier());
        scope.spawn(|| endpoint.barrier());
    });
}

fn main() {}

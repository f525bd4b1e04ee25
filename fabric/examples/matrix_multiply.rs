//! C = A × B, as Global Arrays would do it. The rows of each matrix are spread over the ranks. Each
//! rank draws tasks from a shared counter, gets two tiles, and accumulates their product into C.

use ferroce_fabric::{Endpoint, Job, Op, Remote, Result, Window};

const TILE: usize = 32;
const TILES: usize = 6;
const N: usize = TILE * TILES;

/// A square matrix whose bands of `TILE` rows are dealt out to the ranks in turn.
struct Matrix {
    window: Window<f64>,
    ranks: usize,
}

impl Matrix {
    fn new(job: &Job, endpoint: &mut Endpoint, value: fn(usize, usize) -> f64) -> Result<Self> {
        let rows = (0..N).filter(|row| row / TILE % job.size() == job.rank());
        let values: Vec<_> =
            rows.flat_map(|row| (0..N).map(move |column| value(row, column))).collect();
        let window = endpoint.window(values.len())?;
        window.local().write(0, &values);
        endpoint.fence(&window)?;
        Ok(Self { window, ranks: job.size() })
    }

    fn tile(&self, row: usize, column: usize) -> Remote<'_, f64> {
        let first = row / self.ranks * TILE * N + column * TILE;
        self.window.at(row % self.ranks, first).strided(TILE, N)
    }
}

// Small whole numbers, so that the order of the sums does not matter.
fn a(row: usize, column: usize) -> f64 {
    ((row * 7 + column * 3) % 11) as f64 - 5.0
}

fn b(row: usize, column: usize) -> f64 {
    ((row * 5 + column * column) % 13) as f64 - 6.0
}

fn multiply(job: &Job) -> Result<()> {
    let endpoint = &mut job.endpoint(0)?;
    let (left, right) = (Matrix::new(job, endpoint, a)?, Matrix::new(job, endpoint, b)?);
    let product = Matrix::new(job, endpoint, |_, _| 0.0)?;
    let tasks = endpoint.window::<u64>(usize::from(job.rank() == 0))?;

    let [mut x, mut y, mut z] = [[0.0; TILE * TILE]; 3];
    loop {
        let task = endpoint.fetch_and_op(1, tasks.at(0, 0), Op::Sum)?.wait()? as usize;
        let (i, j, k) = (task / TILES / TILES, task / TILES % TILES, task % TILES);
        if i >= TILES {
            break;
        }
        endpoint.get(left.tile(i, k), &mut x)?;
        endpoint.get(right.tile(k, j), &mut y)?;
        for (at, sum) in z.iter_mut().enumerate() {
            *sum = (0..TILE).map(|k| x[at / TILE * TILE + k] * y[k * TILE + at % TILE]).sum();
        }
        endpoint.accumulate(&z, product.tile(i, j), Op::Sum)?;
    }
    endpoint.fence(&product.window)?;

    if job.rank() == 0 {
        for (i, j) in (0..TILES * TILES).map(|tile| (tile / TILES, tile % TILES)) {
            endpoint.get(product.tile(i, j), &mut z)?;
            for (at, found) in z.into_iter().enumerate() {
                let (row, column) = (i * TILE + at / TILE, j * TILE + at % TILE);
                assert_eq!(found, (0..N).map(|k| a(row, k) * b(k, column)).sum::<f64>());
            }
        }
        println!("{} ranks: the {N} × {N} product equals the serial one", job.size());
    }
    Ok(())
}

fn main() -> Result<()> {
    Job::builder().run(4, multiply).map(drop)
}

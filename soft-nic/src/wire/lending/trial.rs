//! Finds out whether copying or lending is quicker, and again every so often.

use std::time::Duration;

/// A trial times so many turns of the way in use, and then of the other.
const TURNS: u16 = 8;
/// The first of those find the caches as the way before has left them.
const WARM_UP: u16 = 4;
/// The turns from one trial to the next.
const PERIOD: u16 = 1024;

#[derive(Default)]
pub(super) struct Trial {
    turn: u16,
    is_lending_better: bool,
    /// The best times for a packet, copied and lent. Noise only adds to a time.
    best: [Option<Duration>; 2],
}

impl Trial {
    #[inline]
    pub(super) fn lends(&self) -> bool {
        self.is_lending_better != (TURNS..2 * TURNS).contains(&self.turn)
    }

    /// Takes what a packet has cost in the turn that has just ended.
    pub(super) fn note(&mut self, time: Duration) {
        if self.turn < 2 * TURNS && self.turn % TURNS >= WARM_UP {
            let best = &mut self.best[usize::from(self.lends())];
            *best = Some(best.unwrap_or(time).min(time));
        }
        self.turn = (self.turn + 1) % PERIOD;
        if self.turn == 2 * TURNS {
            let [copied, lent] = std::mem::take(&mut self.best);
            self.is_lending_better = lent < copied;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The turns of a period in which it lends, if each way takes so many nanoseconds.
    fn period(trial: &mut Trial, mut time: impl FnMut(u16, bool) -> u64) -> u16 {
        let turn = |turn| {
            let lends = trial.lends();
            trial.note(Duration::from_nanos(time(turn, lends)));
            u16::from(lends)
        };
        (0..PERIOD).map(turn).sum()
    }

    #[test]
    fn it_starts_by_copying_and_follows_the_quicker_way() {
        let (mut trial, slow_if) = (Trial::default(), |is_slow| if is_slow { 900 } else { 700 });
        assert!(!trial.lends());
        assert_eq!(period(&mut trial, |_, lends| slow_if(lends)), TURNS);
        assert_eq!(period(&mut trial, |_, lends| slow_if(!lends)), PERIOD - TURNS);
        assert_eq!(period(&mut trial, |_, lends| slow_if(!lends)), PERIOD - TURNS);
        assert_eq!(period(&mut trial, |_, lends| slow_if(lends)), TURNS);
    }

    #[test]
    fn neither_a_lost_processor_nor_a_warm_cache_misleads_it() {
        let time = |turn, lends| match (turn % TURNS, lends) {
            (0..WARM_UP, true) => 1,
            (WARM_UP, false) => 5_000_000,
            _ => 700 + u64::from(lends),
        };
        assert_eq!(period(&mut Trial::default(), time), TURNS);
    }
}

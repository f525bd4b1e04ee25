//! The view on a terminal.

use super::view::{self, History};
use anyhow::Result;
use console::{style, truncate_str};
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, queue};
use ferroce_diagnostics::traffic::Reading;
use nix::sys::signal::{SigSet, Signal};
use std::io::{self, Write};
use std::time::{Duration, Instant};

/// Gives the terminal back when it is dropped.
struct Screen;

impl Drop for Screen {
    fn drop(&mut self) {
        // The main thread has the lock of standard output.
        let mut words = Vec::new();
        _ = queue!(words, cursor::Show, LeaveAlternateScreen);
        _ = nix::unistd::write(io::stdout(), &words);
        _ = terminal::disable_raw_mode();
    }
}

pub(super) fn show(out: &mut impl Write, mut reading: Reading, interval: Duration) -> Result<()> {
    let endings = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    endings.thread_block()?;
    terminal::enable_raw_mode()?;
    let _screen = Screen;
    std::thread::spawn(move || {
        let signal = endings.wait().unwrap_or(Signal::SIGTERM);
        drop(Screen);
        std::process::exit(128 + signal as i32);
    });
    execute!(out, EnterAlternateScreen, cursor::Hide)?;

    let (mut history, mut sample, mut scroll) = (History::default(), None, 0);
    let mut due = Instant::now() + interval.min(Duration::from_millis(250));
    loop {
        let (width, height) =
            terminal::size().map(|(width, height)| (usize::from(width), usize::from(height)))?;
        let table = sample
            .as_ref()
            .map_or(vec![String::new()], |sample| view::lines(width, sample, Some(&history)));
        let page = height.saturating_sub(3).max(1);
        scroll = (table.len() - 1).saturating_sub(page).min(scroll);
        let title = format!(
            "{}  every {interval:?}; q ends it, and the arrow keys scroll",
            style("ferroce top").bold()
        );
        let lines = [&title, "", &table[0]]
            .into_iter()
            .chain(table[1 + scroll..].iter().map(String::as_str));
        let mut frame = Vec::new();
        for (row, line) in (0..).zip(lines.take(height)) {
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine))?;
            write!(frame, "{}", truncate_str(line, width, ""))?;
        }
        queue!(frame, Clear(ClearType::FromCursorDown))?;
        out.write_all(&frame).and_then(|()| out.flush())?;

        if !event::poll(due.saturating_duration_since(Instant::now()))? {
            let earlier = std::mem::replace(&mut reading, Reading::take()?);
            history.add(sample.insert(reading.since(&earlier)));
            due = Instant::now() + interval;
        } else if let Event::Key(KeyEvent { code, modifiers, .. }) = event::read()? {
            match code {
                KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Down => scroll += 1,
                KeyCode::PageDown => scroll += page,
                KeyCode::Up => scroll = scroll.saturating_sub(1),
                KeyCode::PageUp => scroll = scroll.saturating_sub(page),
                _ => {}
            }
        }
    }
}

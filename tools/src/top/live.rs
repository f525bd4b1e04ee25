//! The full-screen view, drawn with ratatui.

use super::view::{self, History};
use crate::screen;
use anyhow::Result;
use ferroce_diagnostics::traffic::{Reading, Sample};
use nix::sys::signal::{SigSet, Signal};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::crossterm::{cursor, execute};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Row, Table, Wrap};
use ratatui::{DefaultTerminal, Frame};
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};
use std::{io, process, thread};

/// The first sample comes after at most this long, so that the screen does not stay empty.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
/// A terminal with fewer columns than this gets no sparklines.
const MIN_WIDTH_FOR_SPARKLINES: u16 = 96;
/// The space between two columns.
const SPACING: u16 = 2;

/// Shows the view until the user quits or a signal ends the process.
pub(super) fn show(reading: Reading, interval: Duration) -> Result<()> {
    restore_terminal_on_signals()?;
    // A `Terminal` panics in its destructor if the terminal has hung up, so it is never dropped.
    let terminal = ratatui::try_init().map(ManuallyDrop::new).map_err(Into::into);
    let result = terminal.and_then(|mut terminal| run(&mut terminal, reading, interval));
    restore_terminal();
    result
}

fn restore_terminal() {
    _ = ratatui::try_restore();
    _ = execute!(io::stdout(), cursor::Show);
}

/// Starts a thread that restores the terminal before a signal ends the process.
fn restore_terminal_on_signals() -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    thread::spawn(move || {
        let signal = signals.wait().unwrap_or(Signal::SIGTERM);
        // The lock keeps the main thread from drawing on the restored terminal.
        let _stdout = io::stdout().lock();
        restore_terminal();
        process::exit(128 + signal as i32);
    });
    Ok(())
}

fn run(terminal: &mut DefaultTerminal, mut reading: Reading, interval: Duration) -> Result<()> {
    let mut view = LiveView { interval, ..LiveView::default() };
    let mut due = Instant::now() + interval.min(FIRST_INTERVAL);
    loop {
        terminal.draw(|frame| view.draw(frame))?;
        if !event::poll(due.saturating_duration_since(Instant::now()))? {
            let earlier = std::mem::replace(&mut reading, Reading::take()?);
            view.add(reading.since(&earlier));
            due = Instant::now() + interval;
        } else if let Event::Key(KeyEvent { code, modifiers, .. }) = event::read()? {
            match code {
                KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Down => view.scroll += 1,
                KeyCode::PageDown => view.scroll += view.page,
                KeyCode::Up => view.scroll = view.scroll.saturating_sub(1),
                KeyCode::PageUp => view.scroll = view.scroll.saturating_sub(view.page),
                _ => {}
            }
        }
    }
}

#[derive(Default)]
struct LiveView {
    interval: Duration,
    sample: Option<Sample>,
    history: History,
    /// The index of the first row on the screen.
    scroll: usize,
    /// How many rows fitted on the screen when it was last drawn.
    page: usize,
}

impl LiveView {
    fn add(&mut self, sample: Sample) {
        self.history.add(self.sample.insert(sample));
    }

    fn draw(&mut self, frame: &mut Frame<'_>) {
        let [top, body] =
            Layout::vertical([Constraint::Length(2), Constraint::Fill(1)]).areas(frame.area());
        let help = format!("  every {:?}; q quits, and the arrow keys scroll", self.interval);
        frame.render_widget(Line::from_iter(["ferroce top".bold(), help.into()]), top);
        match self.sample.as_ref().map(view::shown_rows) {
            None => {}
            Some(rows) if rows.is_empty() => {
                frame.render_widget(Paragraph::new(view::NO_ROWS).wrap(Wrap { trim: true }), body);
            }
            Some(rows) => self.draw_table(frame, body, &rows),
        }
    }

    fn draw_table(&mut self, frame: &mut Frame<'_>, area: Rect, rows: &[view::Row]) {
        self.page = usize::from(area.height).saturating_sub(1).max(1);
        self.scroll = self.scroll.min(rows.len().saturating_sub(self.page));

        let has_sparklines = area.width >= MIN_WIDTH_FOR_SPARKLINES;
        let sparklines = has_sparklines.then_some(("messages", view::SPARKLINE_WIDTH));
        let columns = || view::FIGURE_COLUMNS.into_iter().chain(sparklines);
        let label = |row: &view::Row| Line::from(screen::plain(&row.label));
        let right = |text: String| Line::from(text).right_aligned();

        let figures: Vec<_> = rows.iter().map(view::Row::figures).collect();
        let mut widths = Vec::from_iter(columns().enumerate().map(|(index, (_, least))| {
            let cells = figures.iter().filter_map(|row| row.get(index));
            cells.map(String::len).fold(least, usize::max) as u16
        }));
        // The labels get what the other columns leave, so a narrow terminal cuts no figure.
        let room = area.width.saturating_sub(widths.iter().map(|width| width + SPACING).sum());
        let longest = rows.iter().map(|row| label(row).width());
        widths.insert(0, room.min(longest.fold(view::LABEL_HEADING.len(), usize::max) as u16));

        let headings = columns().map(|(heading, _)| right(heading.to_owned()));
        let header = Row::from_iter([view::LABEL_HEADING.into()].into_iter().chain(headings));

        let table_rows = rows.iter().skip(self.scroll).take(self.page).map(|row| {
            let sparkline = has_sparklines.then(|| self.history.sparkline(&row.key));
            let cells = row.figures().into_iter().chain(sparkline).map(right);
            Row::from_iter([label(row)].into_iter().chain(cells)).style(match row.health() {
                view::Health::Good => Style::new(),
                view::Health::Retransmitting => Style::new().yellow(),
                view::Health::Failing => Style::new().red(),
            })
        });
        let table = Table::new(table_rows, Constraint::from_lengths(widths));
        frame.render_widget(table.header(header.bold()).column_spacing(SPACING), area);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferroce_diagnostics::traffic::{Flow, ProcessRates};
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use ratatui::buffer::Buffer;
    use ratatui::style::Color;

    /// A view of ten processes, the busiest first. Only the first has errors.
    fn view_of(name: &str) -> LiveView {
        let process = |pid: u32| ProcessRates {
            injected: Vec::new(),
            pid,
            name: name.to_owned(),
            per_second: Flow {
                messages_out: f64::from(200 - pid),
                bytes_out: 12.34e9,
                errors: f64::from(pid == 100),
                ..Flow::default()
            },
            queue_pairs: Vec::new(),
        };
        let (mut view, processes) = (LiveView::default(), (100..110).map(process).collect());
        view.add(Sample { seconds: 1.0, processes, ports: Vec::new() });
        view
    }

    fn draw(view: &mut LiveView, width: u16, height: u16) -> Buffer {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| view.draw(frame)).unwrap().buffer.clone()
    }

    fn line(screen: &Buffer, y: u16) -> String {
        (0..screen.area.width).map(|x| screen[(x, y)].symbol()).collect()
    }

    #[test]
    fn scrolling_keeps_the_heading_and_stops_at_the_last_row() {
        let mut view = view_of("busy");
        view.scroll = 100;
        let screen = draw(&mut view, 100, 7);
        assert!(line(&screen, 2).starts_with(view::LABEL_HEADING), "{screen:?}");
        assert!(line(&screen, 3).starts_with("106 busy"), "{screen:?}");
        assert!(line(&screen, 6).starts_with("109 busy"), "{screen:?}");
    }

    #[test]
    fn a_narrow_terminal_loses_sparklines_and_labels_but_no_figure() {
        let mut view = view_of("a-very-long-name-for-a-process");
        assert!(line(&draw(&mut view, 100, 5), 3).contains('█'));
        let row = line(&draw(&mut view, 80, 5), 3);
        assert!(!row.contains('█') && row.starts_with("100 a-very"), "{row}");
        assert!(row.contains(&crate::units::bandwidth(12.34e9)), "{row}");
        for (width, height) in [(0, 0), (1, 1), (5, 3), (30, 4)] {
            draw(&mut view, width, height);
        }
    }

    #[test]
    fn errors_are_red_and_names_are_escaped() {
        let screen = draw(&mut view_of("\x1b[2J"), 100, 5);
        assert_eq!([screen[(0, 3)].fg, screen[(0, 4)].fg], [Color::Red, Color::Reset]);
        assert!(line(&screen, 3).starts_with(r"100 \u{1b}[2J"), "{screen:?}");
    }
}

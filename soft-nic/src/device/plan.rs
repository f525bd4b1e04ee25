//! Reads the failures that the user has scheduled: `FERROCE_INJECT` and `FERROCE_FAIL`.

use super::config::{parse_chance, parse_time};
use crate::inject::{CallFailure, Calls, ScheduledEvent, Trigger};
use crate::injected_event::find_name;
use crate::limits::{NAME, device_name};
use ferroce_driver::{Error, ErrorKind, Result};

fn wrong(item: &str, remedy: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, "", format_args!("cannot read {:?}", item.trim()))
        .with_remedy(remedy)
}

/// Splits a list at semicolons and line ends, and at each comma that is not inside a number such as 1,5.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let is_end = |&(at, mark): &(usize, &str)| {
        mark != "," || !text[at + 1..].starts_with(|c: char| c.is_ascii_digit())
    };
    let ends: Vec<_> =
        text.match_indices([';', '\n', ',']).filter(is_end).map(|(at, _)| at).collect();
    let mut start = 0;
    let items = ends
        .into_iter()
        .chain([text.len()])
        .map(move |end| &text[std::mem::replace(&mut start, end + 1)..end]);
    items.filter(|item| !item.trim().is_empty())
}

/// Reads `100` or `100th`.
fn count(text: &str) -> Option<u64> {
    let digits = ["st", "nd", "rd", "th"].iter().find_map(|suffix| text.strip_suffix(suffix));
    digits.unwrap_or(text).replace('_', "").parse().ok().filter(|count| *count > 0)
}

/// The index of a device among `names`. The device's own name, such as `soft1`, always works.
pub fn find_device(typed: &str, names: &[String]) -> Result<usize> {
    let own =
        (0..names.len()).find(|index| device_name(NAME, *index).eq_ignore_ascii_case(typed.trim()));
    own.map_or_else(|| find_name(typed, "device", &Vec::from_iter(names.iter().enumerate())), Ok)
}

/// Reads a list such as `port-down soft1 at 2s; qp-fatal soft0 after 100 requests`, for the devices `names`.
pub fn parse_events(text: &str, names: &[String]) -> Result<Vec<ScheduledEvent>> {
    let parse = |item: &str| {
        const FORM: &str = "write 'port-down soft1 at 2s', or 'port-down soft1 after 100 requests'";
        let lower = item.to_lowercase();
        let words: Vec<_> =
            lower.split_whitespace().filter(|word| !["on", "the"].contains(word)).collect();
        let event = words.first().ok_or_else(|| wrong(item, FORM))?.parse()?;
        let when = words.iter().position(|word| ["at", "after"].contains(word));
        let device = match words[1..when.unwrap_or(words.len())] {
            [] if names.len() == 1 => 0,
            [] => {
                return Err(wrong(item, &format!("name one of the devices: {}", names.join(", "))));
            }
            [name] => find_device(name, names)?,
            _ => return Err(wrong(item, FORM)),
        };
        let trigger = match when.map(|when| &words[when + 1..]) {
            Some([number, "request" | "requests"] | ["request", number]) => {
                count(number).map(Trigger::AfterRequests)
            }
            time => time.and_then(|time| parse_time(&time.join(" ")).ok()).map(Trigger::At),
        };
        Ok(ScheduledEvent { event, device, trigger: trigger.ok_or_else(|| wrong(item, FORM))? })
    };
    items(text).map(parse).collect()
}

/// Reads a list such as `reg_mr:3; post_send:1%`.
pub fn parse_calls(text: &str) -> Result<Vec<CallFailure>> {
    let parse = |item: &str| {
        const FORM: &str =
            "write reg_mr:3 for the third call, or reg_mr:1% for a share of the calls";
        let (call, which) = item.split_once([':', '=']).unwrap_or((item, ""));
        let (call, which) = (call.parse()?, which.trim());
        let which = if which.ends_with('%') {
            parse_chance(which).ok().map(Calls::Share)
        } else {
            count(which).map(Calls::Nth)
        };
        Ok(CallFailure { call, which: which.ok_or_else(|| wrong(item, FORM))? })
    };
    items(text).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inject::VerbsCall;
    use crate::injected_event::InjectedEvent;
    use std::time::Duration;

    fn events(text: &str) -> Result<Vec<ScheduledEvent>> {
        parse_events(text, &["mlx5_0".to_owned(), "mlx5_1".to_owned()])
    }

    #[test]
    fn a_schedule_is_read_as_people_write_it() {
        let down = ScheduledEvent {
            event: InjectedEvent::PortDown,
            device: 1,
            trigger: Trigger::At(Duration::from_millis(1500)),
        };
        let fatal = ScheduledEvent {
            event: InjectedEvent::QpFatal,
            device: 0,
            trigger: Trigger::AfterRequests(100),
        };
        for text in [
            "port-down mlx5_1 at 1.5s; qp-fatal mlx5_0 after 100 requests",
            " PORT_DOWN on Soft1 after 1,5 s,qp-fatal soft0 after the 100th request;",
            "port-down soft1 at 1500ms\r\nqp-fatal soft0 at request 100\r\n",
        ] {
            assert_eq!(events(text).unwrap(), [down, fatal], "{text}");
        }
        let calls = [(VerbsCall::RegMr, Calls::Nth(3)), (VerbsCall::Connect, Calls::Share(0.005))];
        for text in [
            "reg_mr:3;connect:0.5%",
            "ibv_reg_mr : 3rd, RDMA_CONNECT=0,5 %",
            "reg-mr:3\nconnect:.5%",
        ] {
            assert_eq!(
                parse_calls(text).unwrap(),
                calls.map(|(call, which)| CallFailure { call, which }),
                "{text}"
            );
        }
    }

    #[test]
    fn a_mistake_is_answered_with_the_right_names_or_the_form() {
        for (error, words) in [
            (events("port-dwon soft1 at 1s").err(), "port-down, port-up"),
            (events("at 1s").err(), "port-down, port-up"),
            (events("stall soft2 at 1s").err(), "mlx5_0, mlx5_1"),
            (events("stall at 1s").err(), "mlx5_0, mlx5_1"),
            (events("stall soft1").err(), "at 2s"),
            (events("stall soft1 after 100").err(), "100 requests"),
            (events("stall soft1 after 1,000 requests").err(), "100 requests"),
            (parse_calls("regmr:1").err(), "alloc_pd, reg_mr"),
            (parse_calls("reg_mr").err(), "reg_mr:3"),
            (parse_calls("reg_mr:0").err(), "reg_mr:3"),
            (parse_calls("reg_mr:0.5").err(), "reg_mr:1%"),
        ] {
            assert!(
                error.as_ref().is_some_and(|error| error.to_string().contains(words)),
                "{error:?}"
            );
        }
    }
}

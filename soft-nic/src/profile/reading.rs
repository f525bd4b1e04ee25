//! Reads a profile's file. Comments and trailing commas are allowed, since people edit the file.

use super::fields::{FIELDS, OTHERS};
use super::{LOAD, Profile, VERSION, parse_device_name};
use crate::identity;
use ferroce_driver::abi::{
    IBV_ATOMIC_GLOB, IBV_LINK_LAYER_ETHERNET, IBV_LINK_LAYER_INFINIBAND, c_text,
};
use ferroce_driver::{
    Departures, Error, ErrorKind, GidEntry, GidType, PROVIDERS, Provider, Record, Result, closest,
    parse_number,
};
use jsonc_parser::ast::Value;
use jsonc_parser::common::Ranged;
use std::fmt::Display;
use std::net::IpAddr;

/// The most entries in a GID table or a P_Key table. Each entry is a file in sysfs.
const MOST_ENTRIES: u64 = 4096;

struct Source<'a> {
    /// The file's path, or the name of a built-in profile.
    label: &'a str,
    text: &'a str,
}

/// A value in the file, with its full name.
#[derive(Clone)]
struct Item<'a> {
    name: String,
    value: &'a Value<'a>,
    source: &'a Source<'a>,
}

impl Source<'_> {
    fn error(&self, cause: impl Display, remedy: impl Display) -> Error {
        Error::new(ErrorKind::InvalidInput, LOAD, format_args!("{}: {cause}", self.label))
            .with_remedy(remedy)
    }
}

impl<'a> Item<'a> {
    /// An error whose cause is this item's name and then `predicate`.
    fn error(&self, predicate: impl Display, remedy: impl Display) -> Error {
        let line = 1 + self.source.text[..self.value.start()].matches('\n').count();
        self.source
            .error(format_args!("line {line}: {} {predicate}", self.name.escape_debug()), remedy)
    }

    fn refuse(&self, remedy: impl Display) -> Error {
        let written = self.source.text[self.value.start()..self.value.end()].chars();
        let shown: String =
            written.take(60).map(|c| if c.is_control() { ' ' } else { c }).collect();
        self.error(format_args!("is {shown}"), remedy)
    }

    /// The text of a string or of a number.
    fn word(&self) -> Result<&'a str> {
        match self.value {
            Value::StringLit(string) => Ok(string.value.trim()),
            Value::NumberLit(number) => Ok(number.value),
            _ => Err(self.refuse("write a number, or a string in quotes")),
        }
    }

    fn parsed<T, E: Display>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T> {
        parse(self.word()?).map_err(|remedy| self.refuse(remedy))
    }

    /// One line of text, of fewer than `room` bytes.
    fn line(&self, room: usize) -> Result<String> {
        self.parsed(|text| match text.len() < room && !text.contains(char::is_control) {
            true => Ok(text.to_owned()),
            false => Err(format!("write one line of at most {} bytes", room - 1)),
        })
    }

    fn elements(&self) -> Result<Vec<Self>> {
        let array = self.value.as_array().ok_or_else(|| self.refuse("write a list in [ and ]"))?;
        let item = |(index, value)| Self {
            name: format!("{}[{index}]", self.name),
            value,
            source: self.source,
        };
        Ok(array.elements.iter().enumerate().map(item).collect())
    }

    /// The members of an object, each with its own name.
    fn members(&self) -> Result<Vec<(&'a str, Self)>> {
        let object =
            self.value.as_object().ok_or_else(|| self.refuse("write fields in { and }"))?;
        let dot = if self.name.is_empty() { "" } else { "." };
        let members = object.properties.iter().map(|member| {
            let (key, value) = (member.name.as_str(), &member.value);
            (
                key,
                Self {
                    name: format!("{}{dot}{}", self.name, key.trim().to_lowercase()),
                    value,
                    source: self.source,
                },
            )
        });
        Ok(members.collect())
    }

    /// Adds the fields of this object and of its sections to `fields`.
    fn flatten(&self, known: &[&str], fields: &mut Fields<'a>) -> Result<()> {
        for (_, item) in self.members()? {
            if fields.0.iter().any(|earlier| earlier.name == item.name) {
                return Err(item.error("is given twice", "keep one of them"));
            } else if known.contains(&&*item.name) {
                fields.0.push(item);
            } else if known.iter().any(|name| name.starts_with(&format!("{}.", item.name))) {
                item.flatten(known, fields)?;
            } else {
                let leaf = |name: &str| name.rsplit('.').next().unwrap_or_default().to_owned();
                let misplaced = known.iter().copied().find(|name| leaf(name) == leaf(&item.name));
                let remedy = match misplaced.or_else(|| closest(&item.name, known.iter().copied()))
                {
                    Some(name) => format!("did you mean {name}?"),
                    None => "remove it; `ferroce profiles mlx5-roce --json` shows every field"
                        .to_owned(),
                };
                return Err(item.error("is not a field", remedy));
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Fields<'a>(Vec<Item<'a>>);

impl<'a> Fields<'a> {
    fn get(&self, name: &str) -> Option<&Item<'a>> {
        self.0.iter().find(|item| item.name == name)
    }

    fn list<T>(&self, name: &str, each: impl Fn(&Item<'a>) -> Result<T>) -> Result<Option<Vec<T>>> {
        self.get(name).map(|list| list.elements()?.iter().map(each).collect()).transpose()
    }
}

/// A field that the file leaves out has the soft NIC's own value.
pub(super) fn parse(label: &str, text: &str) -> Result<Profile> {
    const START_OVER: &str = "start from a file that `ferroce profiles --save` has written";
    let source = &Source { label, text };
    let parsed = jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default());
    let parsed = parsed.map_err(|error| {
        source.error(
            format_args!("it is not JSON: {error}"),
            "correct the file at that line and column",
        )
    })?;
    let value = parsed.value.as_ref().filter(|value| value.as_object().is_some());
    let value = value.ok_or_else(|| source.error("it holds no JSON object", START_OVER))?;
    let root = Item { name: String::new(), value, source };

    // A later version may have fields that this one does not know, so the version comes first.
    let (_, version) = (root.members()?.into_iter().find(|(_, item)| item.name == "version"))
        .ok_or_else(|| source.error("version is missing", START_OVER))?;
    match version.parsed(parse_number::<u64>)? {
        VERSION => {}
        0 => return Err(version.refuse(format_args!("write {VERSION}"))),
        _ => {
            return Err(
                version.refuse(format_args!("this Ferroce reads version {VERSION}; upgrade it"))
            );
        }
    }
    let (known, mut fields): (Vec<_>, _) =
        (FIELDS.iter().map(|field| field.name).chain(OTHERS).collect(), Fields::default());
    root.flatten(&known, &mut fields)?;

    let families = || PROVIDERS.iter().map(|provider| provider.name).collect::<Vec<_>>().join(", ");
    let family = fields.get("family").ok_or_else(|| {
        source.error("family is missing", format_args!("give one of {}", families()))
    })?;
    let provider = family.parsed(|name| {
        Provider::named(name).ok_or_else(|| format!("use one of {} or unknown", families()))
    })?;
    let mut record = Record { provider, departures: provider.departures(), ..identity::record() };
    (record.port.attr.flags, record.device.device_cap_flags_ex) = (0, 0);
    for field in FIELDS {
        let set = |item: &Item<'_>| {
            item.parsed(|text| {
                field.set(
                    &mut record,
                    parse_number(text)
                        .map_err(|_| "use a whole number, such as 4096 or \"0x1000\"")?,
                )
            })
        };
        fields.get(field.name).map(set).transpose()?;
    }
    read_others(&fields, &mut record)?;
    check(&fields, &record, source)?;

    let sources = fields.get("sources").map_or(Ok(Vec::new()), Item::members)?.into_iter().map(
        |(source, names)| {
            let names =
                names.elements()?.iter().map(|name| name.line(256)).collect::<Result<_>>()?;
            Ok((source.replace(char::is_control, " "), names))
        },
    );
    let description = fields.get("description").map(|item| item.line(1024)).transpose()?;
    Ok(Profile {
        description: description.unwrap_or_default(),
        record,
        sources: sources.collect::<Result<_>>()?,
    })
}

fn read_others(fields: &Fields<'_>, record: &mut Record) -> Result<()> {
    for item in &fields.0 {
        match &*item.name {
            "name" => record.name = item.parsed(parse_device_name)?,
            "board_id" => record.board_id = item.line(256)?,
            "device.fw_ver" => record.device.orig_attr.fw_ver = c_text(&item.line(64)?),
            "port.link_layer" => {
                record.port.attr.link_layer = item.parsed(|text| match &*text.to_lowercase() {
                    "ethernet" => Ok(IBV_LINK_LAYER_ETHERNET),
                    "infiniband" => Ok(IBV_LINK_LAYER_INFINIBAND),
                    _ => Err(
                        "use \"Ethernet\" or \"InfiniBand\"; an Omni-Path port reports InfiniBand",
                    ),
                })?;
            }
            _ => {}
        }
    }
    let departure = |item: &Item<'_>| {
        item.parsed(|text| {
            let (name, all) =
                (text.to_uppercase(), Departures::all().iter_names().map(|(name, _)| name));
            Departures::from_name(&name).ok_or_else(|| match closest(&name, all) {
                Some(name) => format!("did you mean {name}?"),
                None => {
                    "use a name that `ferroce profiles NAME` shows, such as NO_RESIZE_CQ".to_owned()
                }
            })
        })
    };
    record.departures |= fields.list("departures", departure)?.into_iter().flatten().collect();
    record.pkeys = fields.list("pkeys", |item| item.parsed(parse_number))?.unwrap_or(vec![0xffff]);
    let is_ethernet = record.port.attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    match fields.list("gids", |item| gid(item, is_ethernet))? {
        Some(gids) => record.gids = gids,
        None if is_ethernet => {}
        None => {
            record.gids =
                vec![GidEntry::new(0, [0xfe80, 0, 0, 0, 0, 0, 0, 1].into(), GidType::InfiniBand)]
        }
    }
    record.gids.sort_by_key(|entry| entry.index);
    Ok(())
}

fn gid(entry: &Item<'_>, is_ethernet: bool) -> Result<GidEntry> {
    let names = ["index", "type", "gid"].map(|name| format!("{}.{name}", entry.name));
    let mut fields = Fields::default();
    entry.flatten(&names.each_ref().map(String::as_str), &mut fields)?;
    let [index, kind, gid] = names.map(|name| {
        fields.get(&name).ok_or_else(|| entry.error("lacks a field", "give it index, type and gid"))
    });
    let kind = kind?.parsed(|text| match (text.parse(), is_ethernet) {
        (Ok(kind @ (GidType::RoceV1 | GidType::RoceV2)), true)
        | (Ok(kind @ GidType::InfiniBand), false) => Ok(kind),
        (Ok(GidType::Iwarp), _) => {
            Err("the soft NIC cannot imitate iWARP; use a profile of RoCE or InfiniBand")
        }
        (_, true) => Err("on Ethernet, use \"RoCE v1\" or \"RoCE v2\""),
        (_, false) => Err("on InfiniBand, use \"InfiniBand\""),
    })?;
    let address = gid?.parsed(|text| {
        text.parse::<IpAddr>().or(Err("write an address, such as fe80::1 or 192.0.2.1"))
    })?;
    Ok(GidEntry::new(index?.parsed(parse_number)?, address, kind))
}

/// Checks the fields against each other, and against what a device needs to work at all.
fn check(fields: &Fields<'_>, record: &Record, source: &Source<'_>) -> Result<()> {
    let (port, gids) = (&record.port.attr, &record.gids);
    let gids_needed = gids.last().map_or(1, |entry| u64::from(entry.index) + 1);
    let ranges = [
        ("default_inline_data", 0..=record.max_inline_data.min(crate::limits::INLINE_BYTES).into()),
        ("device.max_qp_wr", 1..=i32::MAX as u64),
        ("device.atomic_cap", 0..=IBV_ATOMIC_GLOB.into()),
        ("device.num_comp_vectors", 1..=i32::MAX as u64),
        ("port.active_mtu", 256..=128 << port.max_mtu),
        ("port.gid_tbl_len", gids_needed..=MOST_ENTRIES),
        ("port.pkey_tbl_len", record.pkeys.len() as u64..=MOST_ENTRIES),
    ];
    for (name, range) in ranges {
        let value =
            FIELDS.iter().find(|field| field.name == name).expect("it is a field").get(record);
        if !range.contains(&value) {
            let remedy = format_args!(
                "with the other fields as they are, use {} to {}",
                range.start(),
                range.end()
            );
            return Err(match fields.get(name) {
                Some(item) => item.refuse(remedy),
                None => source
                    .error(format_args!("{name} is missing, so it defaults to {value}"), remedy),
            });
        }
    }
    // The hardware driver needs the opcode to tell which requests the provider has left.
    let stays = Departures::LATE_SENDS_STAY | Departures::LATE_RECEIVES_STAY;
    if let Some(list) = fields.get("departures")
        && record.departures.intersects(stays)
        && record.departures.contains(Departures::ERROR_CQE_HAS_NO_OPCODE)
    {
        let cause = "would give an adapter that never completes requests posted in ERR and has ERROR_CQE_HAS_NO_OPCODE";
        return Err(list.error(
            cause,
            "use a family whose provider never completes such requests, such as hfi1",
        ));
    }
    let twice = gids.windows(2).find(|pair| pair[0].index == pair[1].index);
    match (fields.get("gids"), fields.get("pkeys"), twice) {
        (Some(list), _, Some(pair)) => {
            Err(list.error(format_args!("has the index {} twice", pair[0].index), "keep one entry"))
        }
        (Some(list), ..) if gids.is_empty() => {
            Err(list.error("is empty", "give the port a GID, or leave the field out"))
        }
        (_, Some(list), _) if record.pkeys.is_empty() => {
            Err(list.error("is empty", "give the port a P_Key, such as \"0xffff\""))
        }
        _ => Ok(()),
    }
}

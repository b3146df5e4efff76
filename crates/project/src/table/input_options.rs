//! The options that say which input a table takes, and how it is read.

use chrono::format::StrftimeItems;
use regex::RegexBuilder;

use crate::options::{Options, Setting};
use crate::{Diagnostic, EpochUnit, Format, InputOptions, LogFormat, MaxRejected};

pub(super) fn file_patterns(setting: &Setting) -> Result<Vec<String>, Diagnostic> {
    let patterns: Vec<String> = setting.value.split(',').map(|it| it.trim().to_owned()).collect();
    for pattern in &patterns {
        if pattern.is_empty() || pattern.contains("://") {
            return Err(setting.invalid("expected local paths, such as 'data/*.jsonl'"));
        }
        glob::Pattern::new(pattern).map_err(|error| setting.invalid(error.msg))?;
    }
    Ok(patterns)
}

pub(super) fn max_rejected(setting: &Setting) -> Result<MaxRejected, Diagnostic> {
    MaxRejected::parse(&setting.value)
        .ok_or_else(|| setting.invalid("expected a share such as '10%', or a count such as 100"))
}

pub(super) fn input_options(options: &mut Options) -> Result<InputOptions, Diagnostic> {
    let mut format = options.read("format", |setting| setting.one_of(&Format::NAMES))?;
    let mut implies = |setting: &Setting, implied: Format| match *format.get_or_insert(implied) {
        chosen if chosen == implied => Ok(()),
        chosen => Err(setting.name_site.error(format!(
            "`{}` is an option of the {implied} format, but this table's is {chosen}",
            setting.name
        ))),
    };
    let log_format = options.read("log_format", |setting| {
        implies(setting, Format::Nginx)?;
        LogFormat::parse(&setting.value).map_err(|why| setting.invalid(why))
    })?;
    let pattern = options.read("pattern", |setting| {
        implies(setting, Format::Regex)?;
        // `.*` must not stop at the first line of a record that has several.
        let pattern = RegexBuilder::new(&setting.value).dot_matches_new_line(true).build();
        let pattern = pattern.map_err(|why| setting.invalid(why))?;
        match pattern.capture_names().flatten().next() {
            Some(_) => Ok(pattern),
            None => Err(setting.invalid("it has no named groups, such as (?P<message>.*)")),
        }
    })?;
    let delimiter = options.read("delimiter", |setting| {
        implies(setting, Format::Csv)?;
        match setting.value.as_bytes() {
            br"\t" | b"tab" => Ok(b'\t'),
            [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
            _ => Err(setting.invalid(r"expected one ASCII character, such as ';' or '\t'")),
        }
    })?;
    let decimals_are_digits = options.read("decimal_handling", |setting| {
        implies(setting, Format::Debezium)?;
        setting.one_of(&[("precise", false), ("string", true)])
    })?;
    let time_format = |setting: &Setting| match StrftimeItems::new(&setting.value).parse() {
        Ok(_) if setting.value.contains('%') => Ok(setting.value.clone()),
        _ => Err(setting.invalid("expected a strftime pattern, such as '%d/%m/%Y %H:%M'")),
    };
    let year = |setting: &Setting| {
        let year = setting.value.parse().ok().filter(|year| (1970..=9999).contains(year));
        year.ok_or_else(|| setting.invalid("expected a year, such as 2024"))
    };
    let marks = [(".", false), (",", true)];
    Ok(InputOptions {
        format,
        log_format,
        pattern,
        delimiter,
        decimals_are_digits,
        headerless: options.read("header", Setting::flag)? == Some(false),
        decimal_comma: options.read("decimal_mark", |it| it.one_of(&marks))?.unwrap_or(false),
        epoch: options.read("epoch", |setting| setting.one_of(&EpochUnit::NAMES))?,
        time_format: options.read("time_format", time_format)?,
        year: options.read("year", year)?,
        keep_raw: options.read("keep_raw", Setting::flag)?.unwrap_or(false),
    })
}

//! Finds the `model` part of a multipart form. It may come after the file, and the last one counts.

use super::json_api::MAX_NAME_BYTES;
use super::{ModelPlace, Request};
use crate::request::body::{Body, Cursor, Unreadable};

/// No line of a part's headers may be longer.
const MAX_LINE_BYTES: usize = 8 << 10;

pub(super) fn read(body: &dyn Body, content_type: &str) -> Result<Request, Unreadable> {
    let boundary = parameter(content_type, "boundary").filter(|text| !text.is_empty()).ok_or(Unreadable)?;
    let delimiter = format!("\r\n--{boundary}");
    let (mut cursor, mut request) = (Cursor::new(body), Request::default());
    // The first delimiter needs no line break before it.
    if !take(&mut cursor, delimiter.trim_start().as_bytes()) || !ends_delimiter(&mut cursor) {
        skip_content(&mut cursor, &delimiter)?;
    }
    let mut place = None;
    while !take(&mut cursor, b"--") {
        line(&mut cursor)?;
        let is_model = headers_name_the_model(&mut cursor)?;
        let start = cursor.offset();
        let end = skip_content(&mut cursor, &delimiter)?;
        if is_model {
            request.is_model_in_doubt |= place.is_some();
            place = Some(start..end);
        }
    }
    if let Some(place) = place {
        let mut cursor = Cursor::new(body);
        cursor.advance(place.start);
        let name: Result<Vec<u8>, _> = (0..place.len().min(MAX_NAME_BYTES)).map(|_| cursor.byte()).collect();
        request.model = Some(String::from_utf8_lossy(&name?).into_owned());
        request.model_place = Some(ModelPlace::FormPart(place));
    }
    Ok(request)
}

fn headers_name_the_model(cursor: &mut Cursor) -> Result<bool, Unreadable> {
    let mut is_model = false;
    loop {
        let line = line(cursor)?;
        if line.is_empty() {
            return Ok(is_model);
        }
        let (name, value) = line.split_once(':').ok_or(Unreadable)?;
        if name.eq_ignore_ascii_case("content-disposition") {
            // Servers differ on whether they decode this form of a name.
            if parameter(value, "name*").is_some() {
                return Err(Unreadable);
            }
            is_model = parameter(value, "name") == Some("model") && parameter(value, "filename").is_none();
        }
    }
}

/// Moves past the next delimiter, and returns where that began.
fn skip_content(cursor: &mut Cursor, delimiter: &str) -> Result<usize, Unreadable> {
    loop {
        let rest = cursor.rest();
        let (length, found) = (rest.len(), memchr::memchr(b'\r', rest));
        if length == 0 {
            return Err(Unreadable);
        }
        cursor.advance(found.unwrap_or(length));
        let start = cursor.offset();
        // Only a delimiter's first byte is a carriage return, so a failed match hides no other.
        if found.is_some() && take(cursor, delimiter.as_bytes()) && ends_delimiter(cursor) {
            return Ok(start);
        }
    }
}

fn ends_delimiter(cursor: &mut Cursor) -> bool {
    matches!(cursor.peek(), Some(b'\r' | b'-'))
}

/// Moves past as much of `expected` as is there, and returns whether that was all of it.
fn take(cursor: &mut Cursor, expected: &[u8]) -> bool {
    for &byte in expected {
        if cursor.peek() != Some(byte) {
            return false;
        }
        cursor.advance(1);
    }
    true
}

fn line(cursor: &mut Cursor) -> Result<String, Unreadable> {
    let mut line = Vec::new();
    while line.len() < MAX_LINE_BYTES {
        match cursor.byte()? {
            b'\n' => return Ok(String::from_utf8_lossy(line.trim_ascii_end()).into_owned()),
            byte => line.push(byte),
        }
    }
    Err(Unreadable)
}

/// The last value of a parameter in a header such as `form-data; name="model"`.
fn parameter<'a>(header: &'a str, wanted: &str) -> Option<&'a str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let separates = |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        character == ';' && !is_quoted
    };
    let pairs = header.split(separates).filter_map(|part| part.split_once('='));
    let (_, value) = pairs
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
        .fold(None, |_, pair| Some(pair))?;
    Some(value.trim().trim_matches('"'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;
    use crate::request::body::Windowed;

    fn form(parts: &[(&str, &str)]) -> String {
        let part = |(disposition, content): &(&str, &str)| {
            format!("--b\r\nContent-Disposition: form-data; {disposition}\r\n\r\n{content}\r\n")
        };
        parts.iter().map(part).collect::<String>() + "--b--\r\n"
    }

    fn model(body: &str) -> Result<Option<String>, Unreadable> {
        let read = |size| read(&Windowed(body.as_bytes(), size), "multipart/form-data; Boundary=\"b\"");
        let whole = read(body.len())?;
        for size in 1..9 {
            assert_eq!(read(size)?.model_place, whole.model_place);
        }
        if let Some(ModelPlace::FormPart(place)) = whole.model_place {
            assert_eq!(Some(&body[place]), whole.model.as_deref());
        }
        Ok(whole.model)
    }

    #[portable_test]
    fn the_last_model_field_counts_and_nothing_in_a_file_does() {
        let lookalike = "\r\r\n--bb\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nin-the-file\r";
        let file = (r#"name="file"; filename="a\"; name=model; x=\".wav""#, lookalike);
        assert_eq!(model(&form(&[file])), Ok(None));
        assert_eq!(model(&form(&[(r#"name="model"; filename="m""#, "x")])), Ok(None));
        assert_eq!(model(&form(&[("name=model", "a"), file])), Ok(Some("a".into())));
        let twice = form(&[("name=model", "a"), file, ("NAME=\"model\"", "b")]);
        assert_eq!(model(&format!("preamble\r\n{twice}")), Ok(Some("b".into())));
    }

    #[portable_test]
    fn a_form_that_is_cut_or_ambiguous_is_unreadable() {
        let whole = form(&[("name=model", "a")]);
        assert_eq!(model(whole.trim_end_matches("--b--\r\n")), Err(Unreadable));
        assert_eq!(model(&form(&[("name*=utf-8''model", "a")])), Err(Unreadable));
    }
}

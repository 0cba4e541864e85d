//! From the bytes that editors save to text with `\n` line ends.

/// Reads UTF-8, UTF-16 with or without a byte order mark, and Latin-1.
pub fn text(bytes: &[u8]) -> String {
    let decoded = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes),
        // Chunk by chunk, so that one Latin-1 comment does not garble a UTF-8 path.
        _ => bytes.utf8_chunks().fold(String::with_capacity(bytes.len()), |mut text, chunk| {
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().iter().map(|&byte| char::from(byte)));
            text
        }),
    };
    // DOS tools end a file with Ctrl-Z.
    let body = decoded.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    if body.len() == decoded.len() && !body.contains('\r') {
        return decoded;
    }
    body.replace("\r\n", "\n").replace('\r', "\n")
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units = bytes.as_chunks().0.iter().map(|&pair| unit(pair));
    char::decode_utf16(units).map(|character| character.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

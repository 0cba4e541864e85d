//! Git's pkt-lines: reading those at the start of a request, and writing our own.

/// The pkt-lines at the start of a request, up to the first flush or delimiter. The last item is
/// `None` if the bytes end before that.
pub fn packets(mut bytes: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut ended = false;
    std::iter::from_fn(move || {
        if ended {
            return None;
        }
        // Only a whole packet lets the iteration go on.
        ended = true;
        let Some(digits) = bytes.get(..4) else { return Some(None) };
        let length = digits
            .iter()
            .try_fold(0, |sum, &digit| Some(sum * 16 + char::from(digit).to_digit(16)? as usize));
        let length = length.filter(|&length| length >= 4)?;
        let Some((packet, rest)) = bytes.split_at_checked(length) else { return Some(None) };
        bytes = rest;
        ended = false;
        Some(Some(&packet[4..]))
    })
}

/// Whether a stateless request builds no pack: a command that only lists things, or the lone flush with which git probes a server
/// before a large request. `None` if too little of it has arrived to tell.
pub fn is_cheap_request(start: &[u8], protocol_2: bool) -> Option<bool> {
    if start.starts_with(b"0000") {
        return Some(true);
    }
    for packet in packets(start) {
        let packet = packet?;
        if !protocol_2 {
            break;
        }
        if let Some(command) = packet.strip_prefix(b"command=") {
            let command = command.strip_suffix(b"\n").unwrap_or(command);
            return Some(matches!(command, b"ls-refs" | b"bundle-uri" | b"object-info"));
        }
    }
    Some(false)
}

/// The side bands, by the byte that starts each packet.
#[derive(Clone, Copy)]
pub enum Band {
    Data = 1,
    Progress = 2,
    Error = 3,
}

pub fn packet(text: &str) -> String {
    format!("{:04x}{text}", text.len() + 4)
}

pub fn on_band(band: Band, text: &str) -> String {
    packet(&format!("{}{text}", char::from(band as u8)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_judged_only_once_its_command_has_arrived() {
        let request = [packet("agent=x\n"), packet("command=ls-refs\n")].concat();
        assert_eq!(is_cheap_request(request.as_bytes(), true), Some(true));
        assert_eq!(is_cheap_request(&request.as_bytes()[..request.len() - 1], true), None);
        assert_eq!(is_cheap_request(request.as_bytes(), false), Some(false));
        assert_eq!(is_cheap_request(packet("command=fetch").as_bytes(), true), Some(false));
    }
}

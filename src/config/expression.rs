//! Counts as arithmetic: `+ - * / ( )`, decimals, `cpu` and `${scaling.concurrency}`.

use super::document::Invalid;

const MAX_DEPTH: u32 = 32;
const CPU_NAMES: [&str; 4] = ["${scaling.concurrency}", "${cpu}", "cpus", "cpu"];
const EXAMPLE: &str = "write a number, or arithmetic such as 2*cpu or (cpu+1)/2";

pub fn evaluate(text: &str, cpus: f64) -> Result<f64, Invalid> {
    let mut parser = Parser { rest: text, cpus };
    let value = parser.sum(0)?;
    match parser.peek() {
        None if value.is_finite() => Ok(value),
        None => Err(Invalid::new("the result is too large", "use a smaller number")),
        Some(',') => Err(Invalid::comma()),
        Some('#') => Err(Invalid::new("a comment follows the value", "put it on a line of its own")),
        Some(')') => Err(Invalid::new("a `)` has no `(`", EXAMPLE)),
        Some(_) => Err(Invalid::new("an operator is missing", EXAMPLE)),
    }
}

struct Parser<'a> {
    rest: &'a str,
    cpus: f64,
}

impl Parser<'_> {
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        self.rest.chars().next()
    }

    fn take(&mut self, symbols: &[char]) -> Option<char> {
        let symbol = self.peek().filter(|symbol| symbols.contains(symbol))?;
        self.rest = &self.rest[1..];
        Some(symbol)
    }

    fn sum(&mut self, depth: u32) -> Result<f64, Invalid> {
        let mut value = self.product(depth)?;
        while let Some(operator) = self.take(&['+', '-']) {
            let term = self.product(depth)?;
            value += if operator == '+' { term } else { -term };
        }
        Ok(value)
    }

    fn product(&mut self, depth: u32) -> Result<f64, Invalid> {
        let mut value = self.operand(depth)?;
        while let Some(operator) = self.take(&['*', '/']) {
            let factor = self.operand(depth)?;
            if operator == '/' && factor == 0.0 {
                return Err(Invalid::new("division by zero", "divide by something other than 0"));
            }
            value = if operator == '*' { value * factor } else { value / factor };
        }
        Ok(value)
    }

    fn operand(&mut self, depth: u32) -> Result<f64, Invalid> {
        if depth > MAX_DEPTH {
            return Err(Invalid::new("the expression nests more than 32 deep", "simplify it"));
        }
        match self.take(&['(', '-', '+']) {
            Some('(') => {
                let value = self.sum(depth + 1)?;
                self.take(&[')']).map(|_| value).ok_or(Invalid::new("a `(` is not closed", EXAMPLE))
            }
            Some('-') => Ok(-self.operand(depth + 1)?),
            Some(_) => self.operand(depth + 1),
            None => self.atom(),
        }
    }

    fn atom(&mut self) -> Result<f64, Invalid> {
        let starts =
            |name: &&&str| self.rest.get(..name.len()).is_some_and(|word| word.eq_ignore_ascii_case(name));
        if let Some(name) = CPU_NAMES.iter().find(starts) {
            self.rest = &self.rest[name.len()..];
            return Ok(self.cpus);
        }
        let length = self.rest.bytes().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.')).count();
        let (number, rest) = self.rest.split_at(length);
        self.rest = rest;
        // Whole numbers are the common case, and parse without the float tables being paged in.
        let whole = number.parse::<u32>().map(f64::from);
        whole.or_else(|_| number.parse()).map_err(|_| Invalid::new("expected a number or `cpu`", EXAMPLE))
    }
}

//! Shortens the start-up of static release builds for glibc: see `src/sys/hot.ld` and `src/sys/entry.rs`.

fn main() {
    let is = |name: &str, value: &str| std::env::var(name).is_ok_and(|found| found == value);
    let is_static =
        std::env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    let script = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/sys/hot.ld");
    let mut orders = String::from("cargo::rerun-if-changed=src/sys/hot.ld\n");
    if is("PROFILE", "release") && is("CARGO_CFG_TARGET_ENV", "gnu") && is_static {
        orders += &format!("cargo::rustc-link-arg-bins=-T{}\n", script.display());
        orders += "cargo::rustc-link-arg-bins=-Wl,--wrap=_dl_get_origin\n";
    }
    std::io::Write::write_all(&mut std::io::stdout(), orders.as_bytes()).expect("cargo reads this");
}

//! Tells the names of secrets from other names.

/// Whether the value of a flag or variable of this name must stay out of logs and reports.
pub fn names_a_secret(name: &str) -> bool {
    let name = name.to_lowercase().replace(['-', '_', '.'], "");
    let ends = |end: &str, kinds: &str| kinds.split(' ').any(|kind| name.ends_with(&format!("{kind}{end}")));
    name.contains("secret")
        || name.contains("password")
        || ends("key", "api access private wandb")
        || (name.ends_with("token") && !ends("token", "pad eos bos unk mask sep cls max per"))
}

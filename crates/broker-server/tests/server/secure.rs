//! TLS, passwords, ACLs, limits and reloading.

//! The password hashes that Mosquitto writes. No error quotes any part of one.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use argon2::{Argon2, Params, PasswordHash, PasswordVerifier};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::{digest, pbkdf2};
use subtle::ConstantTimeEq;

/// The most PBKDF2 iterations. Hash costs are capped, since any client can trigger a hash.
pub const MAX_ITERATIONS: u32 = 1_000_000;
const MAX_ARGON2_KIB: u32 = 256 << 10;
const MAX_ARGON2_PASSES: u32 = 16;

/// The only salt length that every Mosquitto release accepts.
const SALT_BYTES: usize = 12;

type Digest = [u8; digest::SHA512_OUTPUT_LEN];

/// A password's hash, which parses from and displays as its text in a password file.
#[derive(Clone, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are the parts of the text, in order")]
pub enum Hash {
    /// `$6$`: one SHA-512 of the password and then the salt. It is not crypt(3)'s `$6$`.
    Sha512 { salt: Vec<u8>, digest: Digest },
    /// `$7$`: PBKDF2-HMAC-SHA512.
    Pbkdf2 { iterations: NonZeroU32, salt: Vec<u8>, digest: Digest },
    /// `$argon2id$`, as a PHC string.
    Argon2(Box<PasswordHash>),
}

impl Hash {
    /// Hashes `password` with PBKDF2 and a fresh salt.
    pub fn new(password: &[u8], iterations: NonZeroU32) -> Self {
        let salt = random::<SALT_BYTES>().to_vec();
        Self::Pbkdf2 { iterations, digest: derive(password, &salt, iterations), salt }
    }

    /// For a password that is stored in the clear anyway. Equal passwords give equal hashes.
    pub(super) fn unsalted(password: &[u8]) -> Self {
        Self::Sha512 { salt: Vec::new(), digest: sha512(password, &[]) }
    }

    /// Checks `password` with a constant-time comparison.
    pub(super) fn verify(&self, password: &[u8]) -> bool {
        match self {
            Self::Sha512 { salt, digest } => sha512(password, salt).ct_eq(digest).into(),
            Self::Pbkdf2 { iterations, salt, digest } => {
                derive(password, salt, *iterations).ct_eq(digest).into()
            }
            Self::Argon2(hash) => Argon2::default().verify_password(password, &**hash).is_ok(),
        }
    }
}

pub(super) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system gives random numbers");
    bytes
}

fn sha512(password: &[u8], salt: &[u8]) -> Digest {
    let digest = digest::digest(&digest::SHA512, &[password, salt].concat());
    digest.as_ref().try_into().expect("the length is SHA-512's")
}

fn derive(password: &[u8], salt: &[u8], iterations: NonZeroU32) -> Digest {
    let mut digest = [0; _];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA512, iterations, salt, password, &mut digest);
    digest
}

impl FromStr for Hash {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let damaged = || String::from("the hash is damaged or cut short");
        let decode = |part| STANDARD.decode(part).map_err(|_| damaged());
        let decode_digest = |part| Digest::try_from(decode(part)?).map_err(|_| damaged());
        match Vec::from_iter(text.splitn(6, '$'))[..] {
            ["", "6", _, digest] if digest.len() == 86 && !digest.ends_with('=') => {
                Err("this hash is crypt(3)'s, not Mosquitto's; set the password again".into())
            }
            ["", "6", salt, digest] => {
                Ok(Self::Sha512 { salt: decode(salt)?, digest: decode_digest(digest)? })
            }
            ["", "7", iterations, salt, digest] => {
                let iterations = (iterations.parse().ok())
                    .filter(|count: &NonZeroU32| count.get() <= MAX_ITERATIONS)
                    .ok_or_else(|| format!("a hash has from 1 to {MAX_ITERATIONS} iterations"))?;
                Ok(Self::Pbkdf2 { iterations, salt: decode(salt)?, digest: decode_digest(digest)? })
            }
            ["", "argon2id", ..] => {
                let hash = PasswordHash::new(text).ok().filter(|hash| hash.hash.is_some());
                let hash = hash.ok_or_else(damaged)?;
                let costs = Params::try_from(&hash).map_err(|_| damaged())?;
                if costs.m_cost() > MAX_ARGON2_KIB || costs.t_cost() > MAX_ARGON2_PASSES {
                    return Err(format!(
                        "an argon2id hash has m={MAX_ARGON2_KIB} and t={MAX_ARGON2_PASSES} at most"
                    ));
                }
                Ok(Self::Argon2(hash.into()))
            }
            ["", "6" | "7", ..] => Err(damaged()),
            _ => Err("the password is not a $6$, $7$ or $argon2id$ hash; \
                      set it with `broker-server passwd`"
                .into()),
        }
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (salt, digest) = match self {
            Self::Sha512 { salt, digest } => f.write_str("$6").map(|()| (salt, digest))?,
            Self::Pbkdf2 { iterations, salt, digest } => {
                write!(f, "$7${iterations}").map(|()| (salt, digest))?
            }
            Self::Argon2(hash) => return write!(f, "{hash}"),
        };
        write!(f, "${}${}", STANDARD.encode(salt), STANDARD.encode(digest))
    }
}

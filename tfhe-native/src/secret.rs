//! All that needs the secret key. Every call draws its seeds afresh from the operating system.

use tfhe::core_crypto::prelude::*;
use tfhe::core_crypto::seeders::UnixSeeder;

use crate::layout::{self, Invalid, LARGE, PARAMETERS, SECRET_KEY_BYTES};

/// The crate's default seeder would prefer the processor's RDSEED.
fn os_seeder() -> UnixSeeder {
    UnixSeeder::new(0)
}

/// The bits of the large key, then those of the small one, a byte each.
pub fn generate() -> Vec<u8> {
    let mut generator = SecretRandomGenerator::<DefaultRandomGenerator>::new(os_seeder().seed());
    let bits: LweSecretKeyOwned<u64> = allocate_and_generate_new_binary_lwe_secret_key(
        LweDimension(SECRET_KEY_BYTES),
        &mut generator,
    );
    bits.as_ref().iter().map(|&bit| bit as u8).collect()
}

pub struct Secret {
    large: GlweSecretKeyOwned<u64>,
    small: LweSecretKeyOwned<u64>,
}

impl Secret {
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        layout::check_length("the secret key", bytes, SECRET_KEY_BYTES)?;
        if bytes.iter().fold(0, |all, byte| all | byte) > 1 {
            return Err(Invalid(
                "the secret key holds a byte that is not 0 or 1".into(),
            ));
        }
        let widen = |bits: &[u8]| bits.iter().map(|&bit| u64::from(bit)).collect();
        let (large, small) = bytes.split_at(LARGE);
        Ok(Self {
            large: GlweSecretKey::from_container(widen(large), PARAMETERS.polynomial_size),
            small: LweSecretKey::from_container(widen(small)),
        })
    }

    /// The keyswitching key, then the bootstrapping key, each in the seeded form.
    pub fn evaluation_key(&self) -> Vec<u8> {
        let mut seeder = os_seeder();

        let seed = seeder.seed();
        let mut key = layout::seeded_keyswitch_key(seed.into(), vec![0; layout::KEYSWITCH_WORDS]);
        generate_seeded_lwe_keyswitch_key(
            &self.large.as_lwe_secret_key(),
            &self.small,
            &mut key,
            PARAMETERS.lwe_noise_distribution,
            &mut seeder,
        );
        let keyswitch = layout::write_seeded(seed, key.as_ref());

        let seed = seeder.seed();
        let mut key = layout::seeded_bootstrap_key(seed.into(), vec![0; layout::BOOTSTRAP_WORDS]);
        par_generate_seeded_lwe_bootstrap_key(
            &self.small,
            &self.large,
            &mut key,
            PARAMETERS.glwe_noise_distribution,
            &mut seeder,
        );
        [keyswitch, layout::write_seeded(seed, key.as_ref())].concat()
    }

    /// One ciphertext for each message, in the seeded form.
    pub fn encrypt(&self, messages: &[i8]) -> Vec<u8> {
        let mut seeder = os_seeder();
        let seed = seeder.seed();
        if messages.is_empty() {
            return layout::write_seeded(seed, &[]);
        }
        let encoded: Vec<_> = messages.iter().map(|&m| layout::encode(m.into())).collect();
        let mut list = layout::seeded_list(seed.into(), vec![0; messages.len()]);
        encrypt_seeded_lwe_ciphertext_list(
            &self.large.as_lwe_secret_key(),
            &mut list,
            &PlaintextList::from_container(encoded),
            PARAMETERS.glwe_noise_distribution,
            &mut seeder,
        );
        layout::write_seeded(seed, list.as_ref())
    }

    /// The message with its noise, from -16 to 16.
    pub fn phase(&self, bytes: &[u8]) -> Result<f64, Invalid> {
        let ciphertext = layout::read_ciphertext(bytes)?;
        let phase = decrypt_lwe_ciphertext(&self.large.as_lwe_secret_key(), &ciphertext);
        Ok(phase.0 as i64 as f64 / layout::DELTA as f64)
    }
}

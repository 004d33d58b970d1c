//! A weighted sum of ciphertexts, followed by a programmable bootstrap.
//!
//! The steps are those of the crate's `shortint` layer for this parameter set: keyswitch, centred
//! modulus switch, blind rotation, extraction. That layer cannot use the padding bit as a message.

use tfhe::core_crypto::prelude::*;

use crate::layout::{self, DELTA, GLWE_SIZE, Invalid, LARGE, MESSAGES, PARAMETERS, SMALL};

/// The output for each residue. Entries 16 apart must all have the same sum.
pub type Table = [i8; MESSAGES];

pub struct Bootstrapper {
    keyswitch: LweKeyswitchKeyOwned<u64>,
    fourier: FourierLweBootstrapKeyOwned,
}

impl Bootstrapper {
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        layout::check_length("the evaluation key", bytes, layout::EVALUATION_KEY_BYTES)?;
        let (keyswitch, bootstrap) = bytes.split_at(layout::KEYSWITCH_BYTES);

        let (seed, bodies) = layout::read_seeded(keyswitch)?;
        let keyswitch =
            layout::seeded_keyswitch_key(seed, bodies).par_decompress_into_lwe_keyswitch_key();

        let (seed, bodies) = layout::read_seeded(bootstrap)?;
        let standard =
            layout::seeded_bootstrap_key(seed, bodies).par_decompress_into_lwe_bootstrap_key();
        let mut fourier = FourierLweBootstrapKey::new(
            PARAMETERS.lwe_dimension,
            GLWE_SIZE,
            PARAMETERS.polynomial_size,
            PARAMETERS.pbs_base_log,
            PARAMETERS.pbs_level,
        );
        par_convert_standard_lwe_bootstrap_key_to_fourier(&standard, &mut fourier);
        Ok(Self { keyswitch, fourier })
    }

    /// `table[(constant + the weighted sum of the terms) mod 32]`, with fresh noise.
    pub fn run(
        &self,
        terms: &[(impl AsRef<[u8]>, i64)],
        constant: i64,
        table: &Table,
    ) -> Result<Vec<u8>, Invalid> {
        let (mut accumulator, offset) = accumulator(table)?;
        let mut large = weighted_sum(terms, constant)?;

        let mut small = LweCiphertext::new(0, LweSize(SMALL + 1), PARAMETERS.ciphertext_modulus);
        keyswitch_lwe_ciphertext(&self.keyswitch, &large, &mut small);
        let log_modulus = PARAMETERS
            .polynomial_size
            .to_blind_rotation_input_modulus_log();
        let switched = lwe_ciphertext_centered_binary_modulus_switch(small, log_modulus);
        blind_rotate_assign(&switched, &mut accumulator, &self.fourier);
        extract_lwe_sample_from_glwe_ciphertext(&accumulator, &mut large, MonomialDegree(0));

        lwe_ciphertext_plaintext_add_assign(&mut large, offset);
        Ok(layout::write_words(large.as_ref()))
    }
}

fn weighted_sum(
    terms: &[(impl AsRef<[u8]>, i64)],
    constant: i64,
) -> Result<LweCiphertextOwned<u64>, Invalid> {
    let mut sum = allocate_and_trivially_encrypt_new_lwe_ciphertext(
        LweSize(LARGE + 1),
        Plaintext(layout::encode(constant)),
        PARAMETERS.ciphertext_modulus,
    );
    for (bytes, weight) in terms {
        let mut term = layout::read_ciphertext(bytes.as_ref())?;
        lwe_ciphertext_cleartext_mul_assign(&mut term, Cleartext(*weight as u64));
        lwe_ciphertext_add_assign(&mut sum, &term);
    }
    Ok(sum)
}

/// A blind rotation computes only f with f(x + 16) = -f(x). So the table is lowered by its mean,
/// which may be half a message, and the mean is returned, to be added afterwards.
fn accumulator(table: &Table) -> Result<(GlweCiphertextOwned<u64>, Plaintext<u64>), Invalid> {
    const HALF: usize = MESSAGES / 2;
    let pair = |index: usize| i64::from(table[index]) + i64::from(table[index + HALF]);
    if (1..HALF).any(|index| pair(index) != pair(0)) {
        return Err(Invalid(format!("the table {table:?} is not negacyclic")));
    }
    let mean = (DELTA / 2).wrapping_mul(pair(0) as u64);
    let accumulator = generate_programmable_bootstrap_glwe_lut(
        PARAMETERS.polynomial_size,
        GLWE_SIZE,
        HALF,
        PARAMETERS.ciphertext_modulus,
        1,
        |index: u64| layout::encode(table[index as usize].into()).wrapping_sub(mean),
    );
    Ok((accumulator, Plaintext(mean)))
}

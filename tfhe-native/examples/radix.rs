//! Times the crate's own signed radix integers, as the baseline of `benchmarks/tfhe_operations.py`.
//!
//! Reads lines of `OPERATION BITS X Y`, and answers each with `RESULT BOOTSTRAPS SECONDS`. Results
//! wrap at BITS. `RAYON_NUM_THREADS` sets the threads.

use std::error::Error;
use std::time::Instant;

use tfhe::integer::gen_keys_radix;
use tfhe::shortint::parameters::PARAM_MESSAGE_2_CARRY_2_KS_PBS;

const BLOCK_BITS: usize = 2;

fn main() -> Result<(), Box<dyn Error>> {
    let (client, server) = gen_keys_radix(PARAM_MESSAGE_2_CARRY_2_KS_PBS, 1);
    let client = client.as_ref();
    for line in std::io::stdin().lines() {
        let line = line?;
        let [operation, bits, x, y] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!("expected OPERATION BITS X Y, not {line:?}").into());
        };
        let blocks = bits.parse::<usize>()?.div_ceil(BLOCK_BITS);
        let scalar: i64 = y.parse()?;
        let x = client.encrypt_signed_radix(x.parse::<i64>()?, blocks);
        let y = client.encrypt_signed_radix(scalar, blocks);

        tfhe::reset_pbs_count();
        let start = Instant::now();
        let result = match operation {
            "add" => server.add_parallelized(&x, &y),
            "sub" => server.sub_parallelized(&x, &y),
            "scale" => server.scalar_mul_parallelized(&x, scalar),
            "mul" => server.mul_parallelized(&x, &y),
            "square" => server.mul_parallelized(&x, &x),
            "maximum" => server.max_parallelized(&x, &y),
            "relu" => server.scalar_max_parallelized(&x, 0i64),
            // The crate has neither of the next two, so they are put together from what it has.
            "sign" => {
                let (above, below) = rayon::join(
                    || server.scalar_gt_parallelized(&x, 0i64),
                    || server.scalar_lt_parallelized(&x, 0i64),
                );
                server
                    .sub_parallelized(&above.into_radix(1, &server), &below.into_radix(1, &server))
            }
            "round" => {
                let raised = server.scalar_add_parallelized(&x, 1i64 << (scalar - 1));
                server.scalar_bitand_parallelized(&raised, -1i64 << scalar)
            }
            _ => return Err(format!("unknown operation {operation:?}").into()),
        };
        let seconds = start.elapsed().as_secs_f64();
        let value: i128 = client.decrypt_signed_radix(&result);
        println!("{value} {} {seconds}", tfhe::get_pbs_count());
    }
    Ok(())
}

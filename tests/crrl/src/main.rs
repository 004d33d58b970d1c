//! Prints what Pornin's crrl makes of GLS254, for the tests to compare byte for byte.
//!
//! `cargo run -- 0 24` gives vectors.txt: the arguments are a seed and a count. Scalars are
//! big-endian, and may be past the order. Each line is one of:
//!
//!     base SCALAR PRODUCT
//!     multiple SCALAR POINT PRODUCT
//!     sum POINT POINT SUM
//!     valid BYTES
//!     invalid BYTES

use crrl::blake2s::Blake2s256;
use crrl::gls254::{Point, Scalar};

type Bytes = [u8; 32];

fn print(kind: &str, fields: &[Bytes]) {
    print!("{kind}");
    for field in fields {
        print!(" ");
        for byte in field {
            print!("{byte:02x}");
        }
    }
    println!();
}

fn reversed(mut bytes: Bytes) -> Bytes {
    bytes.reverse();
    bytes
}

fn scalar_of(big_endian: Bytes) -> Scalar {
    Scalar::decode_reduce(&reversed(big_endian))
}

/// Next to zero, to the order, and to where a scalar's two halves change.
fn edge_scalars() -> Vec<Bytes> {
    let mut scalars = vec![[0xff; 32]];
    let half_length = Scalar::from_u128(1 << 127);
    for centre in [Scalar::ZERO, Scalar::MU, -Scalar::MU, half_length] {
        for offset in -1..=1 {
            scalars.push(reversed((centre + Scalar::from_i32(offset)).encode()));
        }
    }
    scalars
}

fn print_verdict(bytes: Bytes) {
    match Point::decode(&bytes) {
        Some(_) => print("valid", &[bytes]),
        None => print("invalid", &[bytes]),
    }
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let seed = &arguments[1];
    let count: usize = arguments[2].parse().expect("a count");
    let mut draws = 0;
    let mut draw = || {
        draws += 1;
        Blake2s256::hash(format!("{seed} {draws}").as_bytes())
    };

    let mut scalars = edge_scalars();
    scalars.extend((0..count).map(|_| draw()));
    for scalar in scalars {
        let point = Point::BASE * scalar_of(draw());
        let product = point * scalar_of(scalar);
        let multiple = Point::BASE * scalar_of(scalar);
        print("base", &[scalar, multiple.encode()]);
        print("multiple", &[scalar, point.encode(), product.encode()]);
        // The edges make these equal, opposite and infinite.
        let sum = point + product;
        print("sum", &[point.encode(), product.encode(), sum.encode()]);
    }

    for _ in 0..2 * count {
        let mut bytes = draw();
        bytes[15] &= 0x7f;
        bytes[31] &= 0x7f;
        print_verdict(bytes);
    }
    for mut bytes in [[0; 32], Point::BASE.encode()] {
        print_verdict(bytes);
        for bit in [0, 63, 64, 126, 127, 128, 254, 255] {
            bytes[bit / 8] ^= 1 << (bit % 8);
            print_verdict(bytes);
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

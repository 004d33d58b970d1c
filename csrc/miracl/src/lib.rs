//! MIRACL Core's P-256 behind a C interface, for backend.cpp.
//!
//! Points cross it as plain coordinates, never as MIRACL's bytes, which turn a bad point into
//! infinity and infinity into a bad point. Nothing here allocates.

use miracl_core::nist256::{big::BIG, ecp::ECP, fp::FP};
use std::mem::{align_of, size_of, MaybeUninit};

type Words = [u64; 4];

/// As in curve/affine.hpp: infinity is all zeros.
#[repr(C)]
pub struct Affine {
    x: Words,
    y: Words,
}

// backend.cpp keeps points, and field elements, as opaque blocks of these sizes.
const _: () = assert!(size_of::<ECP>() == 144 && size_of::<FP>() == 48 && align_of::<ECP>() == 8);

fn big(words: &Words) -> BIG {
    let mut bytes = [0; 32];
    for (chunk, word) in bytes.chunks_mut(8).zip(words.iter().rev()) {
        chunk.copy_from_slice(&word.to_be_bytes());
    }
    BIG::frombytes(&bytes)
}

fn words(mut element: FP) -> Words {
    element.reduce();
    let mut bytes = [0; 32];
    element.redc().tobytes(&mut bytes);
    std::array::from_fn(|i| u64::from_be_bytes(std::array::from_fn(|j| bytes[24 - 8 * i + j])))
}

fn product(mut a: FP, b: &FP) -> FP {
    a.mul(b);
    a
}

#[no_mangle]
pub extern "C" fn pcmm_miracl_load(point: &mut MaybeUninit<ECP>, affine: &Affine) {
    point.write(if affine.y == [0; 4] {
        ECP::new()
    } else {
        ECP::new_bigs(&big(&affine.x), &big(&affine.y))
    });
}

/// Converts points to affine with one inversion between them.
///
/// # Safety
/// Each array has `count` entries.
#[no_mangle]
pub unsafe extern "C" fn pcmm_miracl_store(
    points: *const ECP,
    count: usize,
    scratch: *mut FP,
    affine: *mut Affine,
) {
    let mut all = FP::new_int(1);
    for i in 0..count {
        let point = &*points.add(i);
        scratch.add(i).write(all);
        if !point.is_infinity() {
            all.mul(&point.getpz());
        }
    }
    all.inverse(None);
    for i in (0..count).rev() {
        let point = &*points.add(i);
        let (mut x, mut y) = ([0; 4], [0; 4]);
        if !point.is_infinity() {
            let inverse = product(scratch.add(i).read(), &all);
            all.mul(&point.getpz());
            x = words(product(point.getpx(), &inverse));
            y = words(product(point.getpy(), &inverse));
        }
        affine.add(i).write(Affine { x, y });
    }
}

/// Doubles if `a` and `b` are the same.
///
/// # Safety
/// `a` and `b` are points, and `sum` may be either of them.
#[no_mangle]
pub unsafe extern "C" fn pcmm_miracl_add(
    sum: *mut ECP,
    a: *const ECP,
    b: *const ECP,
    subtract: bool,
) {
    let mut result = (*a).clone();
    if a == b {
        result.dbl();
    } else if subtract {
        result.sub(&*b);
    } else {
        result.add(&*b);
    }
    sum.write(result);
}

/// For a scalar of at most `bits` bits. MIRACL's `pinmul` would truncate a wide one silently.
#[no_mangle]
pub extern "C" fn pcmm_miracl_multiply(point: &mut ECP, scalar: &Words, bits: usize, negate: bool) {
    let mut largest = BIG::new_int(1);
    largest.shl(bits);
    *point = point.clmul(&big(scalar), &largest);
    if negate {
        point.neg();
    }
}

#[no_mangle]
pub extern "C" fn pcmm_miracl_solve_for_y(affine: &mut Affine) {
    let point = ECP::new_big(&big(&affine.x));
    affine.y = if point.is_infinity() {
        [0; 4]
    } else {
        words(point.getpy())
    };
}

#[no_mangle]
pub extern "C" fn pcmm_miracl_exercise(rounds: usize) -> u64 {
    let factor = ECP::generator().getpx();
    words((0..rounds).fold(factor, |power, _| product(power, &factor)))[0]
}

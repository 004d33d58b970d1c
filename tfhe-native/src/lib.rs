//! The Python face of the TFHE primitives. Keys and ciphertexts cross it as bytes of fixed length,
//! which are checked first; `pcmm_tfhe_native.pyi` describes each call.

mod bootstrap;
mod layout;
mod secret;

use pyo3::prelude::*;

#[pymodule]
mod pcmm_tfhe_native {
    use pyo3::exceptions::{PyRuntimeError, PyValueError};
    use pyo3::prelude::*;
    use pyo3::pybacked::PyBackedBytes;
    use rayon::prelude::*;

    use crate::bootstrap::{self, Table};
    use crate::layout::{self, Invalid};
    use crate::secret::{self, Secret};

    #[pymodule_export]
    const CIPHERTEXT_BYTES: usize = layout::CIPHERTEXT_BYTES;
    #[pymodule_export]
    const EVALUATION_KEY_BYTES: usize = layout::EVALUATION_KEY_BYTES;
    #[pymodule_export]
    const MAX_QUADRATIC_WEIGHT: u64 = layout::PARAMETERS.max_noise_level.get().pow(2);
    #[pymodule_export]
    const SECRET_KEY_BYTES: usize = layout::SECRET_KEY_BYTES;

    /// Bootstraps per thread between two looks at Ctrl-C: about a second.
    const STRIDE: usize = 64;

    type Job = (Vec<(PyBackedBytes, i64)>, i64, Table);

    impl From<Invalid> for PyErr {
        fn from(error: Invalid) -> Self {
            PyValueError::new_err(error.0)
        }
    }

    /// A pool for one call. Rayon's global one would hang in a forked child.
    fn pool(threads: usize) -> PyResult<rayon::ThreadPool> {
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads.max(1))
            .build()
            .map_err(|error| PyRuntimeError::new_err(error.to_string()))
    }

    #[pyfunction]
    fn generate_secret() -> Vec<u8> {
        secret::generate()
    }

    #[pyfunction]
    fn evaluation_key(py: Python<'_>, secret: &[u8], threads: usize) -> PyResult<Vec<u8>> {
        let (secret, pool) = (Secret::parse(secret)?, pool(threads)?);
        Ok(py.detach(|| pool.install(|| secret.evaluation_key())))
    }

    #[pyfunction]
    fn encrypt(py: Python<'_>, secret: &[u8], messages: Vec<i8>) -> PyResult<Vec<u8>> {
        let secret = Secret::parse(secret)?;
        Ok(py.detach(|| secret.encrypt(&messages)))
    }

    #[pyfunction]
    fn expand(py: Python<'_>, seeded: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        Ok(py.detach(|| layout::expand(seeded))?)
    }

    #[pyfunction]
    fn decrypt(secret: &[u8], ciphertexts: Vec<PyBackedBytes>) -> PyResult<Vec<f64>> {
        let secret = Secret::parse(secret)?;
        ciphertexts
            .iter()
            .map(|bytes| Ok(secret.phase(bytes)?))
            .collect()
    }

    #[pyclass(frozen)]
    struct Bootstrapper(bootstrap::Bootstrapper);

    #[pymethods]
    impl Bootstrapper {
        #[new]
        fn new(py: Python<'_>, key: &[u8], threads: usize) -> PyResult<Self> {
            let pool = pool(threads)?;
            Ok(Self(py.detach(|| {
                pool.install(|| bootstrap::Bootstrapper::parse(key))
            })?))
        }

        fn run(&self, py: Python<'_>, jobs: Vec<Job>, threads: usize) -> PyResult<Vec<Py<PyAny>>> {
            let pool = pool(threads.min(jobs.len()))?;
            let run = |(terms, constant, table): &Job| self.0.run(terms, *constant, table);
            let mut results = Vec::with_capacity(jobs.len());
            for part in jobs.chunks(STRIDE * pool.current_num_threads()) {
                let done: Result<Vec<_>, _> = py
                    .detach(|| pool.install(|| part.par_iter().with_max_len(1).map(run).collect()));
                for bytes in done? {
                    results.push(bytes.into_pyobject(py)?.unbind());
                }
                py.check_signals()?;
            }
            Ok(results)
        }
    }
}

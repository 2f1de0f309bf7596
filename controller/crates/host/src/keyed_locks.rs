//! Locks that are named by a string, and that exist only while they are held or waited for.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::lock;

/// Each lock guards a `T`, through which a holder can leave a result for those who wait behind it.
#[derive(Default)]
pub struct KeyedLocks<T = ()>(Mutex<HashMap<String, Weak<AsyncMutex<T>>>>);

impl<T: Default> KeyedLocks<T> {
    pub async fn lock(&self, key: String) -> OwnedMutexGuard<T> {
        self.get(key).lock_owned().await
    }

    fn get(&self, key: String) -> Arc<AsyncMutex<T>> {
        let mut locks = lock(&self.0);
        locks.retain(|_, weak| weak.strong_count() > 0);
        let shared = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key, Arc::downgrade(&shared));
        shared
    }
}

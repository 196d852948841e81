// What the browser keeps: texts in localStorage, which writes at once, and images in IndexedDB.

const PREFIX = "ortdiffusion.";

/** @param {string} name @returns {any} null if there is none, or it can't be read */
export function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** @param {string} name @param {any} value null forgets it @returns {boolean} whether it worked */
export function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** @type {Promise<IDBDatabase> | null} */
let opened = null;

/** @returns {Promise<IDBDatabase>} */
function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("ortdiffusion", 1);
    request.onupgradeneeded = () => {
      for (const name of ["results", "form"]) request.result.createObjectStore(name);
    };
    request.onsuccess = () => {
      request.result.onclose = () => (opened = null); // the user cleared the site's data
      request.result.onversionchange = () => {
        request.result.close(); // or this tab would hold up a newer page in another
        opened = null;
      };
      resolve(request.result);
    };
    request.onerror = () => reject(request.error);
  });
}

/**
 * Run one request, and wait for its transaction, since a full disk shows only when that ends.
 * @param {"results" | "form"} name @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => IDBRequest} act @returns {Promise<any>}
 */
async function transact(name, mode, act) {
  const transaction = (await (opened ??= open())).transaction(name, mode);
  const request = act(transaction.objectStore(name));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** @param {"results" | "form"} name @returns {Promise<any[]>} in the order of their keys */
export function loadAll(name) {
  return transact(name, "readonly", (store) => store.getAll());
}

/** @param {"results" | "form"} name @param {string} key @param {any} value */
export function save(name, key, value) {
  return transact(name, "readwrite", (store) => store.put(value, key));
}

/** @param {"results" | "form"} name @param {string} key */
export function erase(name, key) {
  return transact(name, "readwrite", (store) => store.delete(key));
}

//! The cache in memory.

use super::*;

fn cache_of(model: &Model, bytes: usize) -> PrefixCache {
    new_cache(model, &CacheOptions::default().memory_bytes(bytes as u64)).unwrap()
}

#[test]
fn rwkv_entries_hit_only_whole() {
    let (model, tokens) = (rwkv(), text(1, 30));
    let mut cache = cache_of(&model, 1 << 30);
    for len in [20, 0, 10] {
        store(&mut cache, &model, &tokens[..len]);
    }
    assert_eq!(hit(&mut cache, &tokens), 20);
    assert_eq!(hit(&mut cache, &tokens[..20]), 10, "the last token is left to read");
    assert_eq!(hit(&mut cache, &branch(&tokens, 19, 5)), 10);
    assert_eq!(hit(&mut cache, &branch(&tokens, 9, 20)), 0);
    assert_eq!(hit(&mut cache, &[]), 0);
}

#[test]
fn a_llama_entry_serves_any_common_prefix_and_is_not_changed_by_it() {
    for exact_cache in [false, true] {
        let (model, tokens) = (llama_from(LlamaSpec::default(), exact_cache), text(1, 140));
        let mut cache = cache_of(&model, 1 << 30);
        store(&mut cache, &model, &tokens);
        for len in [0, 1, 31, 32, 63, 64, 65, 128, 139, 140] {
            assert_eq!(hit(&mut cache, &branch(&tokens, len, 3)), len);
        }
        assert_eq!(hit(&mut cache, &tokens), 139);
        assert_eq!(hit(&mut cache, &tokens[..1]), 0);
    }
}

#[test]
fn the_least_recently_used_entry_goes() {
    for model in [rwkv(), llama()] {
        let texts = [[1, 1], [2, 2], [3, 3], [4, 4], [5, 5]];
        let entry = after(&model, &texts[0]).bytes() + 8;
        let mut cache = cache_of(&model, 4 * entry - 1);
        texts[..3].iter().for_each(|tokens| store(&mut cache, &model, tokens));
        assert!(holds(&mut cache, &texts[0]));
        store(&mut cache, &model, &texts[3]);
        store(&mut cache, &model, &texts[2]);
        store(&mut cache, &model, &texts[4]);
        assert_eq!(texts.map(|tokens| holds(&mut cache, &tokens)), [false, false, true, true, true]);
        assert_eq!(cache.bytes(), 3 * entry as u64);
    }
}

#[test]
fn shared_pages_count_once_and_an_extension_replaces_its_start() {
    let (model, tokens) = (llama(), text(1, 150));
    let (page, mut cache) = (after(&model, &[0]).bytes() as u64, cache_of(&model, 1 << 30));
    for len in [70, 150, 100] {
        store(&mut cache, &model, &tokens[..len]);
    }
    assert_eq!(cache.bytes(), 3 * page + 4 * 150);
    let fork = branch(&tokens, 130, 10);
    store(&mut cache, &model, &fork);
    assert_eq!(cache.bytes(), 4 * page + 4 * (150 + 140));
    assert!(holds(&mut cache, &tokens) && holds(&mut cache, &fork));
}

#[test]
fn an_entry_over_the_budget_evicts_nothing() {
    let (model, tokens) = (llama(), text(1, 100));
    let mut cache = cache_of(&model, after(&model, &tokens).bytes());
    store(&mut cache, &model, &tokens[..40]);
    store(&mut cache, &model, &tokens);
    assert_eq!(hit(&mut cache, &tokens), 40);
}

#[test]
fn random_conversations_stay_exact_and_within_the_budget() {
    for model in [rwkv(), llama()] {
        let budget = 5 * after(&model, &[0]).bytes();
        let (mut cache, mut rng, mut seen) = (cache_of(&model, budget), Rng::new(7), vec![Vec::new()]);
        let (mut runner, mut hits) = (Runner::new(&model, 1), 0);
        for _ in 0..40 {
            let mut tokens = seen[seen.len() - 1 - rng.below(seen.len().min(4))].clone();
            tokens.truncate(rng.below(200));
            let more = 1 + rng.below(50);
            tokens.extend(rng.tokens(more, 250));
            let found = search(&mut cache, &tokens);
            hits += usize::from(found.is_some());
            let mut state = found.unwrap_or_else(|| model.new_state().unwrap());
            assert_continues(state.clone(), &tokens);
            let rest = &tokens[state.position..];
            runner.eval(&mut state, rest).unwrap();
            cache.insert(None, &tokens, Cow::Borrowed(&state));
            assert!(cache.bytes() <= budget as u64);
            seen.push(tokens);
        }
        assert!(hits > 10, "{hits}");
    }
}
